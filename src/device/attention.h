#pragma once

#include <cstdint>

#include "base/dtype.h"
#include "device/numerics.h"

namespace tailrace {

class Vector;

/// One rank's attention. Query head h reads KV head h / (query_heads / kv_heads); scores scale by 1 / sqrt(head_size).
struct AttentionShape {
  int layers = 0;
  int query_heads = 0;
  int kv_heads = 0;
  int head_size = 0;
  /// The model's 16-bit type.
  DType compute_type = DType::f16;
  /// If not 0, a query sees only this many of the latest keys, its own included.
  int window = 0;
  Numerics numerics = {};

  int qkv_width() const { return (query_heads + 2 * kv_heads) * head_size; }
  int output_width() const { return query_heads * head_size; }
};

enum class RopePairing : std::uint8_t {
  /// Dimension i turns with i + dimensions / 2.
  half_split,
  /// Dimension 2i turns with 2i + 1.
  interleaved,
};

/// RMSNorms over each query head and each key head. Both weights are [head_size], or both are null.
struct HeadNorms {
  const Vector* query = nullptr;
  const Vector* key = nullptr;
  float epsilon = 0;
};

/// Pair i turns by the f32 angle position * (frequencies[i] * 2^(-rope_log2_stretch * 2i / dimensions)).
struct Rope {
  RopePairing pairing = RopePairing::half_split;
  /// The leading dimensions of a head that turn; the rest pass through.
  int dimensions = 0;
  /// Device memory, [dimensions / 2].
  const float* frequencies = nullptr;
  /// Multiplies every cosine and sine, as YaRN asks.
  float amplitude = 1;
  /// M-RoPE. Null, or device memory, [dimensions / 2]: a pair marked 1 adds `BatchRow::height_offset` to the position,
  /// and one marked 2 adds `width_offset`.
  const std::int32_t* axes = nullptr;
  /// Applied before the turn. They differ by layer, so `plan_attention` ignores them.
  HeadNorms norms = {};
};

/// A pool of pages for every layer, in its device's own layout. A page may hold anything before it is written.
class KvCache {
 public:
  KvCache(const AttentionShape& shape, int pages) : shape_(shape), pages_(pages) {}
  virtual ~KvCache() = default;

  const AttentionShape& shape() const { return shape_; }
  int pages() const { return pages_; }

 private:
  AttentionShape shape_;
  int pages_;
};

}  // namespace tailrace
