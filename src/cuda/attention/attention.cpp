#include "cuda/attention/attention.h"

#include <algorithm>

#include "cuda/shapes.h"

namespace tailrace::cuda {
namespace {

struct DecodeShape {
  int blocks_a_multiprocessor;
  int stages;
};

/// A deeper ring hides latency when there are few blocks, but leaves less room for other blocks and the next kernel's.
DecodeShape decode_shape(const CardLimits& card, const AttentionShape& shape, int sequences) {
  if (shape.numerics.cache_bits < 16) return {2, 2};
  if (shape.head_size == 64) return {2, 4};
  if (!card.hopper || sequences > 4) return {2, 2};
  return sequences > 1 ? DecodeShape{2, 3} : DecodeShape{1, 4};
}

/// `plan` with its counts filled in: bounds that hold whatever the sequences' lengths are.
AttentionPlan with_counts(AttentionPlan plan, const CardLimits& card, const AttentionShape& shape, int decode_sequences,
                          int prefill_sequences, int prefill_rows) {
  // Few sequences are cut so as to fill the card. Of many, only those well past the average length are cut.
  const int group = shape.query_heads / shape.kv_heads;
  const int blocks_each = shape.kv_heads * ceil_div(group, kDecodeHeads);
  const int blocks = card.multiprocessors * decode_shape(card, shape, decode_sequences).blocks_a_multiprocessor;
  plan.even_spans = std::max({1, blocks / blocks_each, decode_sequences / 2});
  plan.span_count = plan.even_spans + decode_sequences;
  plan.tile_count = ceil_div(prefill_rows * group, kTileQueries) + prefill_sequences;
  return plan;
}

}  // namespace

CardCache::CardCache(const AttentionShape& shape, int pages)
    : KvCache(shape, pages),
      layer_bytes_(static_cast<std::size_t>(pages) * shape.kv_heads *
                   CardPage{shape.head_size, shape.numerics.cache_bits}.bytes()),
      memory_(allocate_on_card(cache_page_bytes(shape) * pages)) {}

AttentionPlan Attention::carve_scratch(Carver& carver, const CardLimits& card, const StepLimits& limits) {
  const AttentionShape& shape = limits.attention;
  if (shape.kv_heads == 0) return {};
  AttentionPlan plan = with_counts({}, card, shape, limits.sequences, limits.sequences, limits.rows);
  const std::size_t heads = shape.query_heads;
  plan.angles = carver.take<float2>(static_cast<std::size_t>(limits.rows) * shape.head_size / 2);
  plan.spans = carver.take<KeySpan>(plan.span_count);
  plan.tiles = carver.take<QueryTile>(plan.tile_count);
  const int partials = shape.numerics.batch_invariant ? limits.sequences * kFixedSpans : plan.span_count;
  plan.partials = carver.take<float>(partials * heads * (shape.head_size + 4));
  plan.arrivals = carver.take<std::int32_t>(limits.sequences * heads);
  return plan;
}

AttentionCall Attention::describe_call(const Batch& batch, const AttentionShape& shape, const Rope& rope) const {
  return {shape, batch, rope,
          with_counts(scratch_, launcher_.limits(), shape, batch.decode_count,
                      batch.sequence_count - batch.decode_count, batch.row_count - batch.decode_count)};
}

void Attention::plan(const Batch& batch, const KvCache& cache, const Rope& rope) {
  make_attention_plan(launcher_, describe_call(batch, cache.shape(), rope));
  // The attention kernels read the plan, and earlier steps' keys, before they wait for their inputs.
  launcher_.separate();
}

void Attention::attend(const Rows& qkv, const Batch& batch, const CardCache& cache, int layer, const Rope& rope,
                       const Rows& output) {
  AttentionCall call = describe_call(batch, cache.shape(), rope);
  call.qkv = qkv.data;
  call.cache = cache.layer(layer);
  call.wide_cache = cache.wide_layer(layer);
  call.output = output.data;
  call.query_norm = values_of(rope.norms.query);
  call.key_norm = values_of(rope.norms.key);
  if (batch.decode_count > 0)
    attend_decode(launcher_, call, decode_shape(launcher_.limits(), call.shape, batch.decode_count).stages);
  if (batch.row_count == batch.decode_count) return;
  write_prefill_cache(launcher_, call);
  if (!call.has_simple_queries()) call.rope.dimensions = 0;
  // Only the sm80 kernel adds in the decode kernel's order.
  if (launcher_.limits().hopper && !call.shape.numerics.batch_invariant) {
    attend_prefill_sm90(launcher_, describer_, call, cache.pages());
  } else {
    attend_prefill_sm80(launcher_, call);
  }
}

void Attention::attend_tiles(const Rows& qkv, int tokens, int heads, const Rows& output) {
  const PictureAttentionCall call{qkv, output, tokens, heads};
  if (launcher_.limits().hopper) {
    attend_pictures_sm90(launcher_, describer_, call);
  } else {
    attend_pictures_sm80(launcher_, call);
  }
}

}  // namespace tailrace::cuda
