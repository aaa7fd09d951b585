#pragma once

#include <cmath>

#include "cpu/cache_rounding.h"
#include "cpu/weights.h"
#include "device/attention.h"
#include "device/batch.h"

namespace tailrace::cpu {

/// Writes the cosine of each pair's angle for one row of the batch, and then each sine: `rope.dimensions` in all.
inline void compute_cos_sin(const Rope& rope, const Batch& batch, int row, float* cos_sin) {
  const int pairs = rope.dimensions / 2;
  const BatchRow& entry = batch.rows[row];
  const float stretch = batch.sequences[entry.sequence].rope_log2_stretch;
  const float* frequencies = rope.frequencies + (stretch < 0 ? pairs : 0);
  const float log2_stretch = stretch < 0 ? 0 : stretch;
  for (int pair = 0; pair < pairs; ++pair) {
    const float slowing = std::exp2(-log2_stretch * static_cast<float>(2 * pair) / static_cast<float>(rope.dimensions));
    const int axis = rope.axes == nullptr ? 0 : rope.axes[pair];
    const int position = entry.position + (axis == 1 ? entry.height_offset : 0) + (axis == 2 ? entry.width_offset : 0);
    const float angle = static_cast<float>(position) * (frequencies[pair] * slowing);
    cos_sin[pair] = std::cos(angle) * rope.amplitude;
    cos_sin[pairs + pair] = std::sin(angle) * rope.amplitude;
  }
}

inline void rotate_head(const Rope& rope, const float* cos_sin, float* head) {
  const int pairs = rope.dimensions / 2;
  const auto rotate_pair = [&](int pair, float& first, float& second) {
    const float x = first;
    const float y = second;
    first = x * cos_sin[pair] - y * cos_sin[pairs + pair];
    second = y * cos_sin[pair] + x * cos_sin[pairs + pair];
  };
  // Two loops, so that each is vectorised.
  if (rope.pairing == RopePairing::half_split) {
    for (int pair = 0; pair < pairs; ++pair) rotate_pair(pair, head[pair], head[pair + pairs]);
  } else {
    for (int i = 0; i < 2 * pairs; i += 2) rotate_pair(i / 2, head[i], head[i + 1]);
  }
}

inline float inverse_rms(const float* values, int count, float epsilon) {
  double squares = 0;
  for (int i = 0; i < count; ++i) squares += static_cast<double>(values[i]) * values[i];
  return static_cast<float>(1 / std::sqrt(squares / count + epsilon));
}

inline void prepare_value(const AttentionShape& shape, const Rope& rope, float* value) {
  if (!rope.norms.values) return;
  const float scale = inverse_rms(value, shape.head_dim, rope.norms.epsilon);
  for (int i = 0; i < shape.head_dim; ++i) value[i] *= scale;
}

/// The end of the keys that a row sees, if it is its sequence's token number `token`.
inline int keys_seen(const Batch& batch, const PagedLayer& layer, int row, int token) {
  const BatchRow& entry = batch.rows[row];
  const int length = batch.sequences[entry.sequence].length;
  if (!layer.causal || length == 0) return length;
  return token + 1 + (layer.sees_whole_images ? entry.sees_ahead : 0);
}

inline float sink_of(const PagedLayer& layer, int query_head) {
  return layer.sinks == nullptr ? -INFINITY : values_of(*layer.sinks)[query_head];
}

/// All that happens to a query or a key before they meet. `norm` is that kind's weights in `rope.norms`.
inline void prepare_head(const AttentionShape& shape, const Rope& rope, const Vector* norm, const float* cos_sin,
                         float* head) {
  if (norm != nullptr) {
    const float scale = inverse_rms(head, shape.head_dim, rope.norms.epsilon);
    const float* weights = values_of(*norm);
    for (int i = 0; i < shape.head_dim; ++i) head[i] = head[i] * scale * weights[i];
  }
  rotate_head(rope, cos_sin, head);
  if (shape.numerics.cache_bits < 16) spread_head(head, shape.head_dim);
}

}  // namespace tailrace::cpu
