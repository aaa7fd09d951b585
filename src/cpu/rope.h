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
  const auto turn = [&](int pair, float& first, float& second) {
    const float x = first;
    const float y = second;
    first = x * turns[pair] - y * turns[pairs + pair];
    second = y * turns[pair] + x * turns[pairs + pair];
  };
  // Two loops, so that each is vectorised.
  if (rope.pairing == RopePairing::half_split) {
    for (int pair = 0; pair < pairs; ++pair) turn(pair, head[pair], head[pair + pairs]);
  } else {
    for (int i = 0; i < 2 * pairs; i += 2) turn(i / 2, head[i], head[i + 1]);
  }
}

}  // namespace tailrace::cpu
