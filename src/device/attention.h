#pragma once

#include <cstdint>

#include "base/dtype.h"

namespace tailrace {

/// One rank's attention. Query head h reads KV head h / (query_heads / kv_heads); scores scale by 1 / sqrt(head_size).
struct AttentionShape {
  int layers = 0;
  int query_heads = 0;
  int kv_heads = 0;
  int head_size = 0;
  /// The model's 16-bit type.
  DType compute_type = DType::f16;

  int qkv_width() const { return (query_heads + 2 * kv_heads) * head_size; }
  int output_width() const { return query_heads * head_size; }
};

enum class RopePairing : std::uint8_t {
  /// Dimension i turns with i + dimensions / 2.
  half_split,
  /// Dimension 2i turns with 2i + 1.
  interleaved,
};

/// Pair i turns by the f32 angle position * (frequencies[i] * 2^(-rope_log2_stretch * 2i / dimensions)).
struct Rope {
  RopePairing pairing = RopePairing::half_split;
  /// The leading dimensions of a head that turn; the rest pass through.
  int dimensions = 0;
  /// Device memory, [dimensions / 2].
  const float* frequencies = nullptr;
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
