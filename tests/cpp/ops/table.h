#pragma once

#include <gtest/gtest.h>

#include <cstddef>
#include <cstdint>
#include <vector>

#include "base/dtype.h"

namespace tailrace::ops {

/// Rows of numbers on the host.
struct Table {
  int rows = 0;
  int width = 0;
  std::vector<float> values;

  Table() = default;
  Table(int row_count, int row_width, float fill = 0)
      : rows(row_count), width(row_width), values(static_cast<std::size_t>(row_count) * row_width, fill) {}

  float& at(int row, int column) { return values[static_cast<std::size_t>(row) * width + column]; }
  const float& at(int row, int column) const { return values[static_cast<std::size_t>(row) * width + column]; }

  Table slice(int first, int count) const;
  void append(const Table& more);
};

/// The same on every machine and standard library.
class Random {
 public:
  explicit Random(std::uint64_t seed) : state_(seed << 32U) {}

  std::uint64_t bits();
  int below(int bound) { return static_cast<int>(bits() % bound); }
  float uniform(float low, float high) { return low + (high - low) * static_cast<float>(bits() >> 40U) * 0x1p-24F; }
  template <typename Value>
  Value pick(std::initializer_list<Value> values) {
    return values.begin()[below(static_cast<int>(values.size()))];
  }

  Table table(int rows, int width, float amplitude);
  /// 0 to `count` - 1, shuffled.
  std::vector<std::int32_t> permutation(int count);

 private:
  std::uint64_t state_;
};

/// The relative error of one rounding to `type`. For f32 it allows for a sum of thousands of terms instead.
float rounding_error(DType type);

float rounded(float value, DType type);
/// Rounded so that every activation type holds it exactly, which lets one oracle's answer serve all devices.
Table exact_in_every_type(Table table);
/// Values within 1 that also lose nothing as 8-bit integers, in groups of any multiple of 32.
Table exact_in_8_bits(Random& random, int rows, int width);

/// An RMSNorm or a LayerNorm with random weights.
struct TableNorm {
  static constexpr float kEpsilon = 1e-5F;

  TableNorm() = default;
  TableNorm(Random& random, int width, bool layer_norm)
      : weights(exact_in_every_type(random.table(1, width, 2))),
        biases(exact_in_every_type(random.table(layer_norm ? 1 : 0, width, 1))) {}

  bool is_layer_norm() const { return biases.rows > 0; }
  /// In double precision, to as many columns as it has weights.
  Table apply(Table input, int first_column = 0) const;

  Table weights;
  Table biases;
};

/// Each element may be off by its tolerance. Where `got` has more rows than `wanted`, those of `wanted` repeat.
testing::AssertionResult matches(const Table& got, const Table& wanted, const Table& tolerances);
testing::AssertionResult equals(const Table& got, const Table& wanted);
/// Tolerates `roundings` roundings of each element to `type`.
testing::AssertionResult matches_rounded(const Table& got, const Table& wanted, DType type, float roundings);

}  // namespace tailrace::ops
