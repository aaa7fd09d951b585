#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>

#include "base/half.h"
#include "device/common/lanes.h"
#include "device/panel.h"

// Work that is written once for every device. A job has `run(part, column)`, which a device calls for each cell of its
// `extent()`, in any order. Where `run` is a template, its `Value` may cover several neighbouring columns.
namespace tailrace {

/// The most rows that one `Substitute` or `RoundWithFeedback` takes, and the largest group.
inline constexpr int kBlockRows = 128;

struct JobExtent {
  int parts = 0;
  int columns = 0;
};

/// Runs `job` for one column.
template <typename Job>
TAILRACE_LANES void run_cell(const Job& job, int part, int column) {
  if constexpr (requires { job.run(part, column); }) {
    job.run(part, column);
  } else {
    job.template run<float>(part, column);
  }
}

struct Clear {
  Panel panel;

  JobExtent extent() const { return {panel.rows, panel.columns}; }
  TAILRACE_LANES void run(int row, int column) const { *panel.at(row, column) = 0; }
};

/// Which rows or columns a `Gather` takes, and a factor for each place that it fills. Null changes nothing.
struct Choice {
  const std::int32_t* order = nullptr;
  const float* factors = nullptr;

  TAILRACE_LANES int source(int place) const { return order == nullptr ? place : order[place]; }
  TAILRACE_LANES float factor(int place) const { return factors == nullptr ? 1 : factors[place]; }
};

/// `to` may be `from` if there is no order.
struct Gather {
  Panel from;
  Panel to;
  Choice rows = {};
  Choice columns = {};
  bool accumulate = false;

  JobExtent extent() const { return {to.rows, to.columns}; }
  TAILRACE_LANES void run(int row, int column) const {
    const float value = *from.at(rows.source(row), columns.source(column)) * rows.factor(row) * columns.factor(column);
    *to.at(row, column) = accumulate ? *to.at(row, column) + value : value;
  }
};

/// Copies the upper triangle to the lower.
struct Mirror {
  Panel square;

  JobExtent extent() const { return {square.rows, square.columns}; }
  TAILRACE_LANES void run(int row, int column) const {
    if (column < row) *square.at(row, column) = *square.at(column, row);
  }
};

/// From rows of any float type.
struct Transpose {
  Rows from;
  Panel to;

  JobExtent extent() const { return {to.rows, to.columns}; }
  TAILRACE_LANES void run(int row, int column) const {
    *to.at(row, column) = load_float(from.data, from.type, static_cast<std::size_t>(column) * from.width + row);
  }
};

/// to = (from - less) * the row's weight, for rows of any float type. `to` may be either of them.
struct WeighRows {
  Rows from;
  /// May be empty.
  Panel less;
  /// May be null.
  const float* weights;
  Panel to;

  JobExtent extent() const { return {to.rows, to.columns}; }
  TAILRACE_LANES void run(int row, int column) const {
    float value = load_float(from.data, from.type, static_cast<std::size_t>(row) * from.width + column);
    if (less.data != nullptr) value -= *less.at(row, column);
    *to.at(row, column) = weights == nullptr ? value : value * weights[row];
  }
};

/// One over each row's root mean square.
struct InverseRms {
  Panel rows;
  float epsilon;
  float* results;

  JobExtent extent() const { return {1, rows.rows}; }
  TAILRACE_LANES void run(int /*part*/, int row) const {
    float sum = 0;
    for (int column = 0; column < rows.columns; ++column) sum += *rows.at(row, column) * *rows.at(row, column);
    results[row] = 1 / sqrtf(sum / static_cast<float>(rows.columns) + epsilon);
  }
};

/// Adds to `sums` each column's sum of values * others, or of the values' magnitudes if `others` is empty.
struct SumColumns {
  Panel values;
  Panel others;
  float* sums;

  JobExtent extent() const { return {1, values.columns}; }
  template <typename Value>
  TAILRACE_LANES void run(int /*part*/, int column) const {
    Value sum{};
    for (int row = 0; row < values.rows; ++row) {
      const auto value = lanes::load<Value>(values.at(row, column));
      sum +=
          others.data == nullptr ? lanes::greater(value, -value) : value * lanes::load<Value>(others.at(row, column));
    }
    lanes::store(sums + column, lanes::load<Value>(sums + column) + sum);
  }
};

/// Solves, in place, for the lower triangle of `factor` or else for its upper.
struct Substitute {
  Panel factor;
  Panel values;
  bool upper;

  JobExtent extent() const { return {1, values.columns}; }
  template <typename Value>
  TAILRACE_LANES void run(int /*part*/, int column) const {
    Value solved[kBlockRows];
    for (int step = 0; step < values.rows; ++step) {
      const int row = upper ? values.rows - 1 - step : step;
      const int first = upper ? row + 1 : 0;
      auto rest = lanes::load<Value>(values.at(row, column));
      for (int known = first; known < first + step; ++known) rest -= *factor.at(row, known) * solved[known];
      solved[row] = rest / *factor.at(row, row);
      lanes::store(values.at(row, column), solved[row]);
    }
  }
};

}  // namespace tailrace
