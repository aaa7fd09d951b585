#include "cuda/sizes/attention_plan.h"

#include <algorithm>

#include "base/error.h"
#include "device/speculation.h"

namespace tailrace::cuda {

// A deeper ring hides latency when there are few blocks, but leaves less room for other blocks and the next kernel's.
DecodeShape decode_shape(const GpuLimits& gpu, const AttentionShape& shape, const Batch& batch) {
  if (shape.numerics.cache_bits < 16) return {2, 2};
  if (shape.head_dim == 64) return {2, 4};
  if (shape.head_dim == 256) return {1, gpu.hopper ? 3 : 1};
  // Where two stages would leave room for only one block, one stage leaves room for two.
  if (gpu.shared_bytes_each(2) < 2 * GpuPage{shape.head_dim, 16}.bytes() && batch.decode_count > 16) return {3, 1};
  if (!gpu.hopper || batch.decode_rows() > std::max(8, batch.decode_count)) return {2, 2};
  // One stage leaves room for a fourth block, which pays if it saves a wave.
  const auto waves = [&](int each) {
    return ceil_div(batch.decode_count * shape.kv_heads, each * gpu.multiprocessors);
  };
  if (waves(4) < waves(3)) return {3, 1};
  if (batch.decode_count > 4) return {3, 2};
  return batch.decode_count > 1 ? DecodeShape{2, 3} : DecodeShape{1, 4};
}

AttentionPlan with_counts(AttentionPlan plan, const GpuLimits& gpu, const AttentionShape& shape, const Batch& batch) {
  // Split-KV: a small batch is split to fill the GPU. In a large one, only sequences well above the mean length are.
  const int group = shape.query_heads / shape.kv_heads;
  const int blocks = gpu.multiprocessors * decode_shape(gpu, shape, batch).blocks_a_multiprocessor;
  const int query_blocks = std::min(batch.decode_count * ceil_div(batch.decode_width * group, kDecodeQueries),
                                    batch.decode_count + batch.decode_rows() * group / kDecodeQueries);
  plan.even_spans = std::max({1, blocks / shape.kv_heads, batch.decode_count / 2});
  plan.span_count = plan.even_spans + query_blocks;
  const int prefill_queries = (batch.row_count - batch.decode_rows()) * group;
  plan.tile_queries = prefill_tile_queries(gpu, shape);
  plan.tile_count = ceil_div(prefill_queries, plan.tile_queries) + batch.sequence_count - batch.decode_count;
  return plan;
}

AttentionPlan carve_attention_plan(Arena& arena, const GpuLimits& gpu, const Needs& needs) {
  if (const int size = needs.span_head_dim; size != 0 && size != 64 && size != 80 && size != 128) {
    throw CheckpointError(concat("The vision tower's heads have ", size,
                                 " dimensions, and the CUDA kernels take 64, 80 or 128. Use device='cpu'."));
  }
  AttentionPlan plan;
  plan.shared_room = SharedKeysRoom::of(gpu, needs.attention, std::max(needs.sequences, needs.draft_rows));
  std::size_t angles = 0;
  std::size_t partial_floats = 0;
  std::size_t arrivals = 0;
  for (const AttentionShape& shape : {needs.attention, needs.draft_attention}) {
    if (shape.query_heads == 0) continue;
    const auto counts_for = [&](int decoding, int prefill_rows) {
      Batch batch;
      batch.row_count = decoding + prefill_rows;
      batch.sequence_count = decoding + needs.sequences;
      batch.decode_count = decoding;
      return with_counts({}, gpu, shape, batch);
    };
    const AttentionPlan most = counts_for(needs.sequences, needs.rows);
    const int rows = std::max(needs.sequences, needs.draft_rows);
    // A sequence has its share of the even spans and one more, and each of its rows has a partial result for each.
    const int drafting_spans = needs.draft_rows == 0 ? 0 : counts_for(std::max(needs.draft_rows, 2), 0).even_spans;
    const std::size_t partial_rows = shape.numerics.batch_invariant
                                         ? rows * kFixedSpans
                                         : std::max(most.even_spans, drafting_spans * (kMaxDrafts + 1)) + rows;
    plan.spans_each =
        std::max(plan.spans_each, std::max(most.even_spans, drafting_spans) +
                                      rows * ceil_div(shape.query_heads / shape.kv_heads, kDecodeQueries));
    plan.tile_count = std::max(plan.tile_count, most.tile_count);
    angles = std::max(angles, static_cast<std::size_t>(needs.rows) * shape.head_dim);
    partial_floats =
        std::max(partial_floats, (partial_rows + plan.shared_room.rows) * shape.query_heads * (shape.head_dim + 4));
    arrivals = std::max(arrivals, static_cast<std::size_t>(rows) * shape.query_heads);
  }
  plan.angles = reinterpret_cast<float2*>(arena.take<float>(angles));
  plan.second_angles = reinterpret_cast<float2*>(arena.take<float>(needs.has_second_rope ? angles : 0));
  plan.spans = arena.take<KeySpan>(static_cast<std::size_t>(needs.cache_groups) * plan.spans_each);
  plan.tiles = arena.take<QueryTile>(plan.tile_count);
  plan.partials = arena.take<float>(partial_floats);
  plan.arrivals = arena.take<std::int32_t>(arrivals);
  plan.shared_tiles = reinterpret_cast<SharedTile*>(arena.take<std::byte>(plan.shared_room.bytes()));
  plan.partial_rows = arena.take<PartialRows>(plan.shared_room.sequences);
  return plan;
}

std::size_t cache_page_bytes(const AttentionShape& shape) {
  // Wide layers have their sizes checked with their scratch memory.
  if (shape.query_heads > 0 && shape.head_dim != 64 && shape.head_dim != 128 && shape.head_dim != 256) {
    throw CheckpointError(concat("This model's attention heads have ", shape.head_dim,
                                 " dimensions, and the CUDA kernels take 64, 128 or 256. Use device='cpu'."));
  }
  const GpuPage page{shape.head_dim, shape.numerics.cache_bits};
  // Prompts read a quantised cache through one more layer, of 16 bits.
  const std::size_t wide_bytes = page.quantized() ? GpuPage{shape.head_dim, 16}.bytes() : 0;
  return (static_cast<std::size_t>(page.bytes()) * shape.layers + wide_bytes) * shape.kv_heads;
}

}  // namespace tailrace::cuda
