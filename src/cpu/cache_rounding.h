#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

#include "base/half.h"
#include "device/attention.h"

// How a quantised KV cache rounds a head. A GPU follows the same rule, in cuda/attention/levels.cuh.
namespace tailrace::cpu {

/// A Hadamard rotation, which keeps the dot products of queries and keys, and spreads a key's few large dimensions over
/// all of them. A size that is no power of two is rotated in blocks.
inline void spread_head(float* head, int size) {
  const int block = size & -size;
  for (int distance = 1; distance < block; distance *= 2) {
    for (int first = 0; first < size; first += 2 * distance) {
      for (int i = first; i < first + distance; ++i) {
        const float other = head[i + distance];
        head[i + distance] = head[i] - other;
        head[i] += other;
      }
    }
  }
  const auto factor = static_cast<float>(1 / std::sqrt(static_cast<double>(block)));
  for (int i = 0; i < size; ++i) head[i] *= factor;
}

/// Replaces a head by whole numbers of `cache_bits` bits, and returns the scale that brings them back. The scale has
/// the model's 16-bit type, and the sign that gives the largest value the lowest number, since that has no opposite.
inline float round_to_levels(const AttentionShape& shape, float* head) {
  // With the sign last, these order as magnitudes do, and NaN comes above all.
  std::uint32_t peak = 0;
  for (int i = 0; i < shape.head_dim; ++i) peak = std::max(peak, std::rotl(std::bit_cast<std::uint32_t>(head[i]), 1));
  const auto lowest = -static_cast<float>(1U << (shape.numerics.cache_bits - 1));
  std::uint32_t stored = 0;  // Room for any type.
  store_float(&stored, shape.compute_type, 0, std::bit_cast<float>(std::rotr(peak, 1)) / lowest);
  const float scale = load_float(&stored, shape.compute_type, 0);
  if (scale == 0 || !std::isfinite(scale)) {
    std::fill_n(head, shape.head_dim, 0.0F);
    return scale;
  }
  // Floats of this size are one apart, so adding it rounds.
  constexpr float kRounder = 0x1.8p23F;
  const float inverse = 1 / scale;
  for (int i = 0; i < shape.head_dim; ++i) {
    head[i] = std::min(-lowest - 1, std::max(lowest, head[i] * inverse)) + kRounder - kRounder;
  }
  return scale;
}

}  // namespace tailrace::cpu
