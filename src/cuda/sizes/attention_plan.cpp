#include "cuda/sizes/attention_plan.h"

#include <algorithm>

#include "base/error.h"

namespace tailrace::cuda {

// A deeper ring hides latency when there are few blocks, but leaves less room for other blocks and the next kernel's.
DecodeShape decode_shape(const GpuLimits& gpu, const AttentionShape& shape, int sequences) {
  if (shape.numerics.cache_bits < 16) return {2, 2};
  if (shape.head_dim == 64) return {2, 4};
  if (!gpu.hopper || sequences > 4) return {2, 2};
  return sequences > 1 ? DecodeShape{2, 3} : DecodeShape{1, 4};
}

AttentionPlan with_counts(AttentionPlan plan, const GpuLimits& gpu, const AttentionShape& shape, int decode_sequences,
                          int prefill_sequences, int prefill_rows) {
  // Split-KV: a small batch is split to fill the GPU. In a large one, only sequences well above the mean length are.
  const int group = shape.query_heads / shape.kv_heads;
  const int blocks_each = shape.kv_heads * ceil_div(group, kDecodeHeads);
  const int blocks = gpu.multiprocessors * decode_shape(gpu, shape, decode_sequences).blocks_a_multiprocessor;
  plan.even_spans = std::max({1, blocks / blocks_each, decode_sequences / 2});
  plan.span_count = plan.even_spans + decode_sequences;
  plan.tile_count = ceil_div(prefill_rows * group, kTileQueries) + prefill_sequences;
  return plan;
}

AttentionPlan carve_attention_plan(Arena& arena, const GpuLimits& gpu, const Needs& needs) {
  if (const int size = needs.span_head_dim; size != 0 && size != 64 && size != 80 && size != 128) {
    throw CheckpointError(concat("The vision tower's heads have ", size,
                                 " dimensions, and the CUDA kernels take 64, 80 or 128. Use device='cpu'."));
  }
  const AttentionShape& shape = needs.attention;
  if (shape.kv_heads == 0) return {};
  AttentionPlan plan = with_counts({}, gpu, shape, needs.sequences, needs.sequences, needs.rows);
  const std::size_t heads = shape.query_heads;
  plan.angles = reinterpret_cast<float2*>(arena.take<float>(static_cast<std::size_t>(needs.rows) * shape.head_dim));
  plan.spans_each = plan.span_count;
  plan.spans = arena.take<KeySpan>(static_cast<std::size_t>(needs.cache_groups) * plan.spans_each);
  plan.tiles = arena.take<QueryTile>(plan.tile_count);
  const int partials = shape.numerics.batch_invariant ? needs.sequences * kFixedSpans : plan.span_count;
  plan.partials = arena.take<float>(partials * heads * (shape.head_dim + 4));
  plan.arrivals = arena.take<std::int32_t>(needs.sequences * heads);
  return plan;
}

std::size_t cache_page_bytes(const AttentionShape& shape) {
  if (shape.head_dim != 64 && shape.head_dim != 128) {
    throw CheckpointError(concat("This model's attention heads have ", shape.head_dim,
                                 " dimensions, and the CUDA kernels take 64 or 128. Use device='cpu'."));
  }
  const GpuPage page{shape.head_dim, shape.numerics.cache_bits};
  // Prompts read a quantised cache through one more layer, of 16 bits.
  const std::size_t wide_bytes = page.quantized() ? GpuPage{shape.head_dim, 16}.bytes() : 0;
  return (static_cast<std::size_t>(page.bytes()) * shape.layers + wide_bytes) * shape.kv_heads;
}

}  // namespace tailrace::cuda
