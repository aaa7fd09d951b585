#include "cuda/sizes/wide_scratch.h"

#include <algorithm>

#include "base/error.h"
#include "device/speculation.h"
#include "device/wide_attention.h"

namespace tailrace::cuda {
namespace {

void check_wide_sizes(const WideLayer& layer) {
  if (layer.latent_dim == 0) {
    if (layer.key_dim == kWideValues) return;
    throw CheckpointError(concat("This model's widest attention heads have ", layer.key_dim,
                                 " dimensions, and the CUDA kernels take ", kWideValues, ". Use device='cpu'."));
  }
  const auto& latent = static_cast<const LatentLayer&>(layer);
  const int rotated = layer.key_dim - layer.latent_dim;
  if (layer.latent_dim == kWideValues && rotated == kLatentRope && latent.plain_dim() % 32 == 0 &&
      latent.plain_dim() <= kWideValues && latent.head_value_dim() % 16 == 0) {
    return;
  }
  throw CheckpointError(
      concat("This model's `kv_lora_rank`, `qk_rope_head_dim`, `qk_nope_head_dim` and `v_head_dim` are ",
             layer.latent_dim, ", ", rotated, ", ", latent.plain_dim(), " and ", latent.head_value_dim(),
             ". The CUDA kernels take ", kWideValues, ", ", kLatentRope, ", a multiple of 32 up to ", kWideValues,
             " and a multiple of 16. Use device='cpu'."));
}

}  // namespace

WideScratch carve_wide_scratch(Arena& arena, const GpuLimits& gpu, const Needs& needs) {
  std::size_t heads = 0;
  for (const WideLayer* layer : needs.wide_layers) {
    check_wide_sizes(*layer);
    heads = std::max<std::size_t>(heads, layer->query_heads);
  }
  if (heads == 0) return {};
  return {arena.take<float>(std::size_t{3} * gpu.multiprocessors * kWideQueries * WideScratch::kPartialFloats),
          arena.take<WideSplit>(heads * std::max(needs.rows, kMaxDraftRows))};
}

}  // namespace tailrace::cuda
