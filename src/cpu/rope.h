#pragma once

#include <cmath>

#include "device/attention.h"
#include "device/batch.h"

namespace tailrace::cpu {

/// Writes the cosine of each pair's angle for one row of the batch, and then each sine: `rope.dimensions` in all.
inline void compute_turns(const Rope& rope, const Batch& batch, int row, float* turns) {
  const int pairs = rope.dimensions / 2;
  const auto position = static_cast<float>(batch.rows[row].position);
  const float log2_stretch = batch.sequences[batch.rows[row].sequence].rope_log2_stretch;
  for (int pair = 0; pair < pairs; ++pair) {
    const float slowing = std::exp2(-log2_stretch * static_cast<float>(2 * pair) / static_cast<float>(rope.dimensions));
    const float angle = position * (rope.frequencies[pair] * slowing);
    turns[pair] = std::cos(angle);
    turns[pairs + pair] = std::sin(angle);
  }
}

inline void turn_head(const Rope& rope, const float* turns, float* head) {
  const int pairs = rope.dimensions / 2;
  const bool split = rope.pairing == RopePairing::half_split;
  for (int pair = 0; pair < pairs; ++pair) {
    const int first = split ? pair : 2 * pair;
    const int second = split ? pair + pairs : 2 * pair + 1;
    const float x = head[first];
    const float y = head[second];
    head[first] = x * turns[pair] - y * turns[pairs + pair];
    head[second] = y * turns[pair] + x * turns[pairs + pair];
  }
}

}  // namespace tailrace::cpu
