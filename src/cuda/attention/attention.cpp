#include "cuda/attention/attention.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace tailrace::cuda {
GpuCache::GpuCache(const AttentionShape& shape, int pages)
    : KvCache(shape, pages),
      layer_bytes_(static_cast<std::size_t>(pages) * shape.kv_heads *
                   GpuPage{shape.head_dim, shape.numerics.cache_bits}.bytes()),
      memory_(allocate_on_gpu(cache_page_bytes(shape) * pages)) {}

// Only the decode kernel does it, and columns after the values would be read later.
bool takes_split_rows(const Rows& qkv, const Batch& batch, const AttentionShape& shape) {
  const int own_heads = shape.query_heads / shape.kv_heads + 2;
  return batch.decode_count == batch.sequence_count && batch.decode_width == 1 && batch.shared_tiles == 0 &&
         qkv.width == shape.qkv_width() && own_heads * shape.head_dim <= kMostSplitValues;
}

AttentionCall Attention::describe_call(const Batch& batch, const AttentionShape& shape, const PagedLayer& layer,
                                       const Rope& rope) const {
  AttentionPlan plan = with_counts(scratch_, launcher_.limits(), shape, batch);
  plan.spans += static_cast<std::ptrdiff_t>(layer.group) * plan.spans_each;
  AttentionCall call{shape, batch, rope, plan, layer};
  if (rope.is_second) call.plan.angles = plan.second_angles;
  call.sinks = values_of(layer.sinks);
  const float scale = layer.score_scale != 0 ? layer.score_scale : static_cast<float>(1 / std::sqrt(shape.head_dim));
  call.score_scale = std::numbers::log2e_v<float> * scale;
  if (layer.window != 0) call.batch.shared_tiles = 0;
  return call;
}

void Attention::plan(const Batch& batch, const KvCache& cache, const Rope& rope, std::span<const int> windows) {
  for (int group = 0; group < std::ssize(windows); ++group) {
    const PagedLayer layer{.window = windows[group], .group = group};
    make_attention_plan(launcher_, describe_call(batch, cache.shape(), layer, group == 0 ? rope : Rope{}));
  }
  // The attention kernels read the plan, and earlier steps' keys, before they wait for their inputs.
  launcher_.separate();
}

void Attention::plan_second_rope(const Batch& batch, const KvCache& cache, const Rope& rope) {
  compute_angles(launcher_, describe_call(batch, cache.shape(), {}, rope));
  launcher_.separate();
}

void Attention::attend_paged(const Rows& qkv, const SplitRows& split, const Batch& batch, const GpuCache& cache,
                             const PagedLayer& layer, const Rope& rope, const Rows& output) {
  AttentionCall call = describe_call(batch, cache.shape(), layer, rope);
  call.qkv = qkv.data;
  call.qkv_width = qkv.width;
  call.split_qkv = split;
  call.cache = cache.layer(layer.layer);
  call.wide_cache = cache.wide_layer(layer.layer);
  call.output = output.data;
  call.query_norm = values_of(rope.norms.query);
  call.key_norm = values_of(rope.norms.key);
  if (call.batch.shared_tiles > 0) attend_shared(call, cache.pages());
  if (batch.decode_count > 0)
    attend_decode(launcher_, call, decode_shape(launcher_.limits(), call.shape, batch).stages);
  if (batch.row_count == batch.decode_rows()) return;
  write_prefill_cache(launcher_, call);
  if (!call.has_simple_queries()) call.rope.dimensions = 0;
  if (takes_sm90_prefill(launcher_.limits(), call.shape)) {
    attend_prefill_sm90(launcher_, tensor_maps_, call, cache.pages());
  } else {
    attend_prefill_sm80(launcher_, call);
  }
}

void Attention::attend_shared(const AttentionCall& call, int cache_pages) {
  if (call.wide_cache != call.cache) widen_shared_pages(launcher_, call);
  if (takes_sm90_prefill(launcher_.limits(), call.shape)) {
    attend_shared_sm90(launcher_, tensor_maps_, call, cache_pages);
  } else {
    attend_shared_sm80(launcher_, call);
  }
}

void Attention::write_cache(const Rows& keys_and_values, const Batch& batch, const GpuCache& cache,
                            const PagedLayer& layer, const Rope& rope) {
  AttentionCall call = describe_call(batch, cache.shape(), layer, rope);
  call.shape.query_heads = 0;
  call.batch.decode_count = 0;
  call.qkv = keys_and_values.data;
  call.qkv_width = keys_and_values.width;
  call.cache = call.wide_cache = cache.layer(layer.layer);
  call.query_norm = values_of(rope.norms.query);
  call.key_norm = values_of(rope.norms.key);
  write_prefill_cache(launcher_, call);
}

void Attention::attend_spans(const Rows& qkv, const Spans& spans, int heads, const Rows& output) {
  // Hopper's kernel runs one block a multiprocessor, so its start-up cost is too high for spans of one page.
  const auto is_short = [](const SpanRun& run) { return run.spans == 0 || run.length <= kPageTokens; };
  if (!launcher_.limits().hopper || std::ranges::all_of(spans, is_short)) {
    attend_spans_sm80(launcher_, {qkv, spans, heads, output});
    return;
  }
  for (const SpanRun& run : spans) {
    const RowSpan rows{run.first_row, run.rows()};
    if (rows.count == 0) continue;
    attend_spans_sm90(launcher_, tensor_maps_, {rows.of(qkv), {{{0, run.length, run.spans}}}, heads, rows.of(output)});
  }
}

}  // namespace tailrace::cuda
