#pragma once

#include <cstdint>

#include "device/common/column_jobs.h"

// The column jobs that round weights to 4 bits. Weights are [inputs, outputs], so a column is one output.
namespace tailrace {

struct GroupShape {
  /// At most kBlockRows.
  int size = 0;
  bool symmetric = false;
};

/// A level stands for (level - zero) * scale.
template <typename Value>
struct Grid {
  Value scale;
  Value zero;

  TAILRACE_LANES Value level_of(Value weight) const { return lanes::nearest_level(weight * (1 / scale) + zero); }
  TAILRACE_LANES Value weight_of(Value level) const { return (level - zero) * scale; }
};

/// One group's weights, and their range, which includes 0.
template <typename Value>
struct GroupWeights {
  Value values[kBlockRows];
  Value low{};
  Value high{};

  TAILRACE_LANES void set(int index, Value value) {
    values[index] = value;
    low = lanes::lesser(low, value);
    high = lanes::greater(high, value);
  }

  /// Centred on the range, of which it covers `share`.
  TAILRACE_LANES Grid<Value> grid(bool symmetric, float share = 1, float zero_shift = 0) const {
    // About the least f16.
    const auto least_scale = lanes::all<Value>(6e-8F);
    const Value step = symmetric ? lanes::greater(low * (-1.0F / 8), high * (1.0F / 7)) : (high - low) * (1.0F / 15);
    const Value scale = lanes::greater(step * share, least_scale);
    if (symmetric) return {scale, lanes::all<Value>(8)};
    return {scale, lanes::nearest_level(7.5F + zero_shift - 0.5F * (low + high) / scale)};
  }
};

/// What plain rounding does to the weights, if each input's are multiplied by its factor before and divided after.
struct RoundingErrors {
  Panel weights;
  const float* factors;
  GroupShape group;
  Panel errors;

  JobExtent extent() const { return {weights.rows / group.size, weights.columns}; }
  template <typename Value>
  TAILRACE_LANES void run(int part, int column) const {
    const int first = part * group.size;
    GroupWeights<Value> scaled;
    for (int index = 0; index < group.size; ++index) {
      scaled.set(index, lanes::load<Value>(weights.at(first + index, column)) * factors[first + index]);
    }
    const Grid<Value> grid = scaled.grid(group.symmetric);
    for (int index = 0; index < group.size; ++index) {
      const Value error = grid.weight_of(grid.level_of(scaled.values[index])) - scaled.values[index];
      lanes::store(errors.at(first + index, column), error * (1 / factors[first + index]));
    }
  }
};

/// Finds each group's grid of least squared error, weighted by the inputs' `importance`. It may clip the range.
struct ChooseGrids {
  static constexpr int kShares = 20;
  static constexpr float kWidestShare = 1.03F;
  static constexpr float kShareStep = 0.02F;

  Panel weights;
  const float* importance;
  GroupShape group;
  /// [groups, outputs].
  Panel scales;
  Panel zeros;

  JobExtent extent() const { return {scales.rows, scales.columns}; }
  template <typename Value>
  TAILRACE_LANES void run(int part, int column) const {
    const int first = part * group.size;
    GroupWeights<Value> own;
    for (int index = 0; index < group.size; ++index) {
      own.set(index, lanes::load<Value>(weights.at(first + index, column)));
    }
    Grid<Value> best = own.grid(group.symmetric);
    Value least = cost(own, best, first);
    const int widest_shift = group.symmetric ? 0 : 1;
    for (int step = 0; step < kShares; ++step) {
      const float share = kWidestShare - kShareStep * static_cast<float>(step);
      for (int shift = -widest_shift; shift <= widest_shift; ++shift) {
        const Grid<Value> grid = own.grid(group.symmetric, share, static_cast<float>(shift));
        const Value sum = cost(own, grid, first);
        best = {sum < least ? grid.scale : best.scale, sum < least ? grid.zero : best.zero};
        least = lanes::lesser(sum, least);
      }
    }
    lanes::store(scales.at(part, column), best.scale);
    lanes::store(zeros.at(part, column), best.zero);
  }

  template <typename Value>
  TAILRACE_LANES Value cost(const GroupWeights<Value>& own, Grid<Value> grid, int first) const {
    Value sum{};
    for (int index = 0; index < group.size; ++index) {
      const Value error = grid.weight_of(grid.level_of(own.values[index])) - own.values[index];
      sum += importance[first + index] * error * error;
    }
    return sum;
  }
};

/// Replaces the weights of a block of inputs with their levels. With the inputs' moments factored as transpose(R) R, an
/// output's error is the length of R times its weights' errors. Going from R's last row to its first, each weight gets
/// the level that brings that row's entry nearest to 0.
struct RoundWithFeedback {
  /// The block's square of R, and the input of each of its rows.
  Panel factor;
  const std::int32_t* inputs;
  /// On entry, what the later blocks' errors add to each of those entries. On return, this block's errors.
  Panel carried;
  Panel weights;
  int group_size;
  Panel scales;
  Panel zeros;

  JobExtent extent() const { return {1, weights.columns}; }
  template <typename Value>
  TAILRACE_LANES void run(int /*part*/, int column) const {
    Value errors[kBlockRows];
    for (int row = factor.rows - 1; row >= 0; --row) {
      auto entry = lanes::load<Value>(carried.at(row, column));
      for (int later = row + 1; later < factor.rows; ++later) entry += *factor.at(row, later) * errors[later];
      const int input = inputs[row];
      const Grid<Value> grid{lanes::load<Value>(scales.at(input / group_size, column)),
                             lanes::load<Value>(zeros.at(input / group_size, column))};
      const auto weight = lanes::load<Value>(weights.at(input, column));
      const Value level = grid.level_of(weight + entry / *factor.at(row, row));
      errors[row] = weight - grid.weight_of(level);
      lanes::store(weights.at(input, column), level);
      lanes::store(carried.at(row, column), errors[row]);
    }
  }
};

/// Packs eight levels to a word: eight columns in AWQ's order, or eight rows in GPTQ's.
struct PackLevels {
  Panel levels;
  bool along_rows;
  std::uint32_t* words;

  TAILRACE_LANES JobExtent extent() const {
    return along_rows ? JobExtent{levels.rows / 8, levels.columns} : JobExtent{levels.rows, levels.columns / 8};
  }
  TAILRACE_LANES void run(int row, int column) const {
    std::uint32_t word = 0;
    for (int nibble = 0; nibble < 8; ++nibble) {
      const float level =
          along_rows ? *levels.at(8 * row + nibble, column) : *levels.at(row, 8 * column + nibble % 4 * 2 + nibble / 4);
      word |= static_cast<std::uint32_t>(level) << (4 * nibble);
    }
    words[static_cast<std::int64_t>(row) * extent().columns + column] = word;
  }
};

}  // namespace tailrace
