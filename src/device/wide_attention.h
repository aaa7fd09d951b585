// Attention whose heads are too wide for `attend_paged`: Gemma 4's full layers, and latent attention.
//
// Such layers share the ordinary cache. A page of it is `layers * kv_heads` units, layer by layer, and each unit has
// room for kPageTokens rows of 2 * head_dim values. A wide KV head takes a unit for its keys, and the next for any
// values of its own.
#pragma once

#include "device/device.h"

namespace tailrace {

/// One rank's part of a layer. Query head h reads KV head h / (query_heads / kv_heads).
struct WideLayer {
  /// It has no window or sinks, and a `score_scale` that is not 0. Its `layer` counts the wide layers of its page.
  PagedLayer paged;
  int query_heads = 0;
  int kv_heads = 0;
  /// Twice the cache's `head_dim`.
  int key_dim = 0;
  /// If not 0, a value is so many leading dimensions of its key. Otherwise it is cached too, and as wide.
  int latent_dim = 0;

  TAILRACE_HOST_DEVICE int value_dim() const { return latent_dim > 0 ? latent_dim : key_dim; }
  TAILRACE_HOST_DEVICE int units_a_head() const { return latent_dim > 0 ? 1 : 2; }
  TAILRACE_HOST_DEVICE int key_unit(int kv_head) const { return (paged.layer * kv_heads + kv_head) * units_a_head(); }
};

class WideOps {
 public:
  virtual ~WideOps() = default;

  /// As `attend_paged`, for a layer with no `latent_dim`, which is among the `Needs`. `rope` needs no plan, and has no
  /// axes. If a row of `qkv` ends after its keys, those serve as the values too, as they are before their norm and
  /// RoPE.
  virtual void attend(const Rows& qkv, const Batch& batch, KvCache& cache, const WideLayer& layer, const Rope& rope,
                      const Rows& output) = 0;
};

}  // namespace tailrace
