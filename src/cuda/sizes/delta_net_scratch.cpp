#include "cuda/sizes/delta_net_scratch.h"

#include "base/error.h"

namespace tailrace::cuda {

DeltaNetScratch carve_delta_net_scratch(Arena& arena, const Needs& needs) {
  const DeltaNetShape& heads = needs.delta_net;
  if (heads.key_heads == 0) return {};
  if (heads.key_dim != kDeltaNetDim || heads.value_dim != kDeltaNetDim) {
    throw CheckpointError(concat("This model's linear attention has keys of ", heads.key_dim, " and values of ",
                                 heads.value_dim, " dimensions, and the CUDA kernels take ", kDeltaNetDim,
                                 ". Use device='cpu'."));
  }
  // Chunks round otherwise than decoding does.
  if (needs.attention.numerics.batch_invariant) return {};
  const DType type = needs.attention.compute_type;
  return {arena.take_rows(type, needs.rows, 2 * heads.key_heads * kDeltaNetDim),
          arena.take_rows(type, needs.rows, 2 * heads.value_heads() * kChunkTokens),
          arena.take_rows(DType::f32, needs.rows, 2 * heads.value_heads())};
}

}  // namespace tailrace::cuda
