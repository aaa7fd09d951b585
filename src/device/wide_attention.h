// Attention whose heads are too wide for `attend_paged`: Gemma 4's full layers, and latent attention.
//
// Such layers share the ordinary cache. A page of it is `layers * kv_heads` units, layer by layer, and each unit has
// room for kPageTokens rows of 2 * head_dim values. A wide KV head takes a unit for its keys, and the next for any
// values of its own.
#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "device/device.h"

namespace tailrace {

/// One rank's part of a layer. Query head h reads KV head h / (query_heads / kv_heads).
struct WideLayer {
  /// It has no window or sinks, and a `score_scale` that is not 0. Its `layer` counts the wide layers of its page, and
  /// is 0 in the first that a batch meets.
  PagedLayer paged;
  int query_heads = 0;
  int kv_heads = 0;
  /// Twice the cache's `head_dim`.
  int key_dim = 0;
  /// Only a `LatentLayer` has one: a value is so many leading dimensions of its key. Any other is cached too, and as
  /// wide.
  int latent_dim = 0;

  TAILRACE_HOST_DEVICE int value_dim() const { return latent_dim > 0 ? latent_dim : key_dim; }
  TAILRACE_HOST_DEVICE int units_a_head() const { return latent_dim > 0 ? 1 : 2; }
  TAILRACE_HOST_DEVICE int key_unit(int kv_head) const { return (paged.layer * kv_heads + kv_head) * units_a_head(); }
};

/// Latent attention, which never expands its cache. A token's one key is its normed latent, and then the dimensions
/// that RoPE rotates. So each head's matrix for keys multiplies its query instead, and its matrix for values its
/// result.
struct LatentLayer : WideLayer {
  /// One for each head. They are dense, have no bias, and were added to their `WeightList` one after another.
  using Matrices = std::vector<std::shared_ptr<const Matrix>>;

  Norm norm;
  /// From the dimensions of a query that do not rotate, to the latent's.
  Matrices key_ups;
  /// From the latent's dimensions to a value's.
  Matrices value_ups;

  int plain_dim() const { return key_ups.front()->inputs(); }
  int head_value_dim() const { return value_ups.front()->outputs(); }
  int scratch_width() const { return query_heads * key_dim + latent_dim + std::max(plain_dim(), head_value_dim()); }
};

struct LatentRows {
  /// Of the activation type. A row starts with the heads, each of which ends in the dimensions that rotate.
  Rows queries;
  /// Of that type or f32. A row ends in a key, as it is before the norm and RoPE.
  Rows latents;
  /// Of the activation type, and `LatentLayer::scratch_width` wide.
  Rows scratch;
};

class WideOps {
 public:
  virtual ~WideOps() = default;

  /// As `attend_paged`, for a layer with no `latent_dim`, which is among the `Needs`. `rope` needs no plan, and has no
  /// axes. If a row of `qkv` ends after its keys, those serve as the values too, as they are before their norm and
  /// RoPE.
  virtual void attend(const Rows& qkv, const Batch& batch, KvCache& cache, const WideLayer& layer, const Rope& rope,
                      const Rows& output) = 0;

  /// The same for a latent layer. It is among the `Needs`, and so is the first of each of its lists of matrices.
  virtual void attend_latent(const LatentRows& rows, const Batch& batch, KvCache& cache, const LatentLayer& layer,
                             const Rope& rope, const Rows& output) = 0;
  /// Its write to the cache alone.
  virtual void write_latents(const Rows& latents, const Batch& batch, KvCache& cache, const LatentLayer& layer,
                             const Rope& rope) = 0;

  /// Copies as many leading columns as `output` has. Both are f32, and both widths are multiples of 8.
  virtual void copy_leading(const Rows& input, const Rows& output) = 0;
};

}  // namespace tailrace
