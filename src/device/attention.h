#pragma once

#include <array>
#include <cstdint>

#include "base/arithmetic.h"
#include "base/dtype.h"
#include "device/numerics.h"

namespace tailrace {

class Vector;

/// One rank's attention. Query head h reads KV head h / (query_heads / kv_heads). It has no query heads if the cache
/// serves wide layers alone: see device/wide_attention.h.
struct AttentionShape {
  /// Those that share a page.
  int layers = 0;
  int query_heads = 0;
  int kv_heads = 0;
  int head_dim = 0;
  /// The model's 16-bit type.
  DType compute_type = DType::f16;
  Numerics numerics = {};

  int qkv_width() const { return (query_heads + 2 * kv_heads) * head_dim; }
  int output_width() const { return query_heads * head_dim; }
};

/// Where one layer's keys and values lie, and which of them it reads.
struct PagedLayer {
  /// Among the layers of its page.
  int layer = 0;
  /// Of `Batch::pages`.
  int column = 0;
  /// If not 0, a query sees only this many of the latest keys, its own included.
  int window = 0;
  /// The place of that window among those that the step was planned for.
  int group = 0;
  /// False: a decoding sequence's rows see its later ones too.
  bool causal = true;
  /// Whether a prompt's rows see as far as `BatchRow::sees_ahead` says.
  bool sees_whole_images = false;
  /// Multiplies the scores. 0 stands for 1 / sqrt(head_dim).
  float score_scale = 0;
  /// Null, or [query_heads]: a further score for each head, which is not scaled and whose value is zero.
  const Vector* sinks = nullptr;
};

/// The earliest token that `token` attends to.
TAILRACE_HOST_DEVICE inline int window_start(int window, int token) {
  return window == 0 || token < window ? 0 : token + 1 - window;
}

/// Adjacent spans of rows, all of one length.
struct SpanRun {
  int first_row = 0;
  int length = 0;
  int spans = 0;

  int rows() const { return length * spans; }
};

/// How rows divide into spans that attend within themselves. The runs cover all the rows, and some may be empty.
using Spans = std::array<SpanRun, 4>;

enum class RopePairing : std::uint8_t {
  /// Dimension i rotates with i + dimensions / 2.
  half_split,
  /// Dimension 2i rotates with 2i + 1.
  interleaved,
};

/// RMSNorms over each query head and each key head. Both weights are [head_dim], or both are null.
struct HeadNorms {
  const Vector* query = nullptr;
  const Vector* key = nullptr;
  float epsilon = 0;
  /// Each value head has one too, with no weight. Only beside the others.
  bool values = false;
};

/// Pair i rotates by the f32 angle position * (frequencies[i] * 2^(-rope_log2_stretch * 2i / dimensions)).
struct Rope {
  RopePairing pairing = RopePairing::half_split;
  /// The leading dimensions of a head that rotate; the rest pass through. 0 suits any plan.
  int dimensions = 0;
  /// Device memory, [dimensions / 2]. A sequence whose `rope_log2_stretch` is negative takes a second list, after this
  /// one.
  const float* frequencies = nullptr;
  /// Multiplies every cosine and sine, as YaRN asks.
  float amplitude = 1;
  /// M-RoPE. Null, or device memory, [dimensions / 2]: a pair marked 1 adds `BatchRow::height_offset` to the position,
  /// and one marked 2 adds `width_offset`.
  const std::int32_t* axes = nullptr;
  /// Applied before RoPE. They differ by layer, so `plan_attention` ignores them.
  HeadNorms norms = {};
  /// It is the one that `plan_second_rope` was given.
  bool is_second = false;
};

/// A pool of equal pages, in its device's own layout. A page may hold anything before it is written.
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
