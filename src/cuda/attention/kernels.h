// The kernels behind `plan_attention`, `attend_paged` and `attend_spans`.
#pragma once

#include <cstdint>

#include "cuda/libraries.h"
#include "cuda/runtime.h"
#include "cuda/sizes/attention_plan.h"
#include "cuda/split_rows.h"

namespace tailrace::cuda {

/// The room that a decode block has for its heads of `AttentionCall::split_qkv`.
inline constexpr int kMostSplitValues = 2048;

struct AttentionCall {
  AttentionShape shape;
  Batch batch;
  Rope rope;
  AttentionPlan plan;
  PagedLayer layer;
  void* qkv = nullptr;
  int qkv_width = 0;
  /// In place of `qkv`, for a step that only decodes.
  SplitRows split_qkv = {};
  /// One layer: [page, KV head], each a GpuPage.
  std::byte* cache = nullptr;
  /// The same in 16 bits, for prompts: the cache itself, or room to restore the pages that they read.
  std::byte* wide_cache = nullptr;
  void* output = nullptr;
  /// The weights of `rope.norms`.
  const float* query_norm = nullptr;
  const float* key_norm = nullptr;
  /// The values of `layer.sinks`.
  const float* sinks = nullptr;
  /// The layer's, times log2(e): scores are kept as powers of two.
  float score_scale = 0;

  TAILRACE_HOST_DEVICE int group() const { return shape.query_heads / shape.kv_heads; }
  TAILRACE_HOST_DEVICE const SharedStart* shared_starts() const {
    return reinterpret_cast<const SharedStart*>(plan.shared_tiles + batch.shared_tiles);
  }
  TAILRACE_HOST_DEVICE const std::int32_t* shared_readers() const {
    return reinterpret_cast<const std::int32_t*>(shared_starts() + batch.decode_count);
  }

  /// Whether the prefill kernels can prepare their queries as they load them. If not, `write_prefill_cache` does.
  TAILRACE_HOST_DEVICE bool has_simple_queries() const {
    return rope.pairing == RopePairing::half_split && rope.dimensions % 16 == 0 && query_norm == nullptr &&
           shape.numerics.cache_bits == 16;
  }

  TAILRACE_HOST_DEVICE int first_page_seen(int token) const { return window_start(layer.window, token) / kPageTokens; }
  /// This layer's page for a row of `Batch::pages`.
  TAILRACE_HOST_DEVICE int pool_page(int block) const { return batch.page(block, layer.column); }

  TAILRACE_HOST_DEVICE std::byte* page(std::byte* pages, GpuPage layout, int index, int kv_head) const {
    return pages + (static_cast<std::size_t>(index) * shape.kv_heads + kv_head) * layout.bytes();
  }
};

/// The arguments of `attend_spans`. A block takes kTileQueries queries of one span and one head.
struct SpanAttentionCall {
  struct Run {
    int first_row;
    int length;
    /// Its blocks end here.
    int end_tile;
  };

  SpanAttentionCall(const Rows& rows, const Spans& spans, int head_count, const Rows& result)
      : qkv(rows), output(result), heads(head_count) {
    int tiles = 0;
    Run* next = runs;
    for (const SpanRun& run : spans) {
      tiles += run.spans * heads * ceil_div(run.length, kTileQueries);
      *next++ = {run.first_row, run.length, tiles};
    }
  }

  Rows qkv;
  Rows output;
  int heads;
  Run runs[std::tuple_size_v<Spans>] = {};  // NOLINT(modernize-avoid-c-arrays): kernels index it.

  int head_dim() const { return output.width / heads; }
  int query_tiles() const { return std::end(runs)[-1].end_tile; }
};

/// Needs only the call's shape, batch, rope, plan and window.
void make_attention_plan(Launcher& launcher, const AttentionCall& call);
/// Its part that depends on the RoPE.
void compute_angles(Launcher& launcher, const AttentionCall& call);

// These come before `attend_decode` in a step that has `SharedKeys`. The first fills `wide_cache` for the others.
void widen_shared_pages(Launcher& launcher, const AttentionCall& call);
void attend_shared_sm80(Launcher& launcher, const AttentionCall& call);
void attend_shared_sm90(Launcher& launcher, TensorMaps& tensor_maps, const AttentionCall& call, int cache_pages);

/// The rest of `attend_paged` for the decoding sequences. A block fetches `stages` pages ahead.
void attend_decode(Launcher& launcher, const AttentionCall& call, int stages);

/// For the other sequences: applies RoPE to their keys, and caches them with their values, which are zero to the page's
/// end if the call has queries. Then fills `wide_cache`, if that is not the cache.
void write_prefill_cache(Launcher& launcher, const AttentionCall& call);
void attend_prefill_sm80(Launcher& launcher, const AttentionCall& call);
void attend_prefill_sm90(Launcher& launcher, TensorMaps& tensor_maps, const AttentionCall& call, int cache_pages);

void attend_spans_sm80(Launcher& launcher, const SpanAttentionCall& call);
/// For a call of one run, which covers its rows.
void attend_spans_sm90(Launcher& launcher, TensorMaps& tensor_maps, const SpanAttentionCall& call);

}  // namespace tailrace::cuda
