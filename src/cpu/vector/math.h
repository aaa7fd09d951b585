#pragma once

#include <type_traits>

#include "cpu/vector/kernels.h"

// What the kernels share. `Simd` is an instruction set's primitives.
namespace tailrace::cpu {

/// Calls `body` with `count`, from 1 to Most, as a constant.
template <int Most, typename Body>
void with_constant(int count, const Body& body) {
  if constexpr (Most > 1) {
    if (count < Most) return with_constant<Most - 1>(count, body);
  }
  body(std::integral_constant<int, Most>());
}

/// Lanes from `count` on get `filler`.
template <typename Simd>
typename Simd::Floats load_first(const float* source, int count, float filler = 0) {
  if (count >= Simd::kLanes) return Simd::load(source);
  typename Simd::Floats values = Simd::splat(filler);
  for (int lane = 0; lane < count; ++lane) values[lane] = source[lane];
  return values;
}

template <typename Simd>
void store_first(float* destination, int count, typename Simd::Floats values) {
  if (count >= Simd::kLanes) return Simd::store(destination, values);
  for (int lane = 0; lane < count; ++lane) destination[lane] = values[lane];
}

/// First to last.
template <typename Simd>
float sum_of_lanes(typename Simd::Floats values) {
  float sum = values[0];
  for (int lane = 1; lane < Simd::kLanes; ++lane) sum += values[lane];
  return sum;
}

/// Within a few units in the last place. It is exactly 1 at 0, passes NaN on, and stays finite. Below -64 it is 0,
/// which keeps slow subnormals out of what follows.
template <typename Simd>
typename Simd::Floats exponential(typename Simd::Floats x) {
  const auto lowest = Simd::splat(-64);
  const auto clamped = Simd::min(Simd::splat(88), Simd::max(lowest, x));
  const auto twos = Simd::round(clamped * Simd::splat(1.44269504F));
  // ln 2 in two parts, as one float is too coarse.
  auto rest = Simd::multiply_add(twos, Simd::splat(-0.693147182F), clamped);
  rest = Simd::multiply_add(twos, Simd::splat(1.90465421e-9F), rest);
  constexpr float kTaylor[] = {1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1, 1};
  auto series = Simd::splat(1.0F / 720);
  for (const float coefficient : kTaylor) series = Simd::multiply_add(series, rest, Simd::splat(coefficient));
  return Simd::zero_where_less(series * Simd::power_of_two(twos), x, lowest);
}

/// Rows x two vectors of sums, held in registers.
template <typename Simd, int Rows>
struct Tile {
  typename Simd::Floats sums[Rows][2] = {};

  /// Adds, step by step, left[row, step] * right[step, column].
  void multiply(const float* left, std::size_t left_row_stride, std::size_t left_step_stride, const float* right,
                std::size_t right_step_stride, std::size_t steps) {
#pragma GCC unroll 4
    for (std::size_t step = 0; step < steps; ++step) {
      const auto low = Simd::load(right + step * right_step_stride);
      const auto high = Simd::load(right + step * right_step_stride + Simd::kLanes);
#pragma GCC unroll 8
      for (int row = 0; row < Rows; ++row) {
        const auto factor = Simd::splat(left[row * left_row_stride + step * left_step_stride]);
        sums[row][0] = Simd::multiply_add(factor, low, sums[row][0]);
        sums[row][1] = Simd::multiply_add(factor, high, sums[row][1]);
      }
    }
  }

  /// Calls `visit(sum, row, column)` for each vector.
  template <typename Visit>
  void for_each(const Visit& visit) {
#pragma GCC unroll 8
    for (int row = 0; row < Rows; ++row) {
      visit(sums[row][0], row, 0);
      visit(sums[row][1], row, Simd::kLanes);
    }
  }
};

}  // namespace tailrace::cpu
