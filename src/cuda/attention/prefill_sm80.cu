// Prefill flash attention by mma.sync, a page at a time. A warp takes 32 queries, or 16 of 256 dimensions. Values load
// while the scores are made, and the next keys while the values are added.
#include "cuda/attention/query_tiles.cuh"
#include "cuda/attention/staging.cuh"
#include "cuda/encoder/text_tile.cuh"

namespace tailrace::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpLanes;

/// `source` is the page's keys or its values.
template <int kHeadDim, typename T>
__device__ __forceinline__ void fetch_page(uint32_t destination, const KeyPage<T>& page, const T* source) {
  constexpr int kRowBytes = kStagedRowBytes<kHeadDim>;
  constexpr int kRowVectors = kRowBytes / 16;
  const int vector = threadIdx.x % kRowVectors;
  const int own_row = threadIdx.x % kThreads / kRowVectors;
  const uint32_t offset = swizzled_offset<kRowBytes>(own_row, vector);
#pragma unroll
  for (int first = 0; first < kPageTokens; first += kThreads / kRowVectors) {
    if (vector * kVectorValues >= kHeadDim) break;
    copy_async(destination + (offset ^ first % 8 * 16) + first * kRowBytes,
               source + min(first + own_row, page.rows - 1) * page.pitch + vector * kVectorValues);
  }
  commit_copies();
}

/// Attention over the fixed spans that are finished.
template <int kHeadDim>
struct EarlierSpans {
  float output[kHeadDim / 2];
  float largest[2];
  float weight[2];

  __device__ __forceinline__ void take(RunningAttention<kHeadDim>& running) {
#pragma unroll
    for (int index = 0; index < kHeadDim / 2; ++index) output[index] = running.output[index / 4][index % 4];
#pragma unroll
    for (int query = 0; query < 2; ++query) {
      largest[query] = running.largest[query];
      weight[query] = running.total_weight(query);
    }
    running = {};
  }

  __device__ __forceinline__ void merge_into(RunningAttention<kHeadDim>& running) const {
    const SpanMerge merges[2] = {{largest[0], running.largest[0]}, {largest[1], running.largest[1]}};
#pragma unroll
    for (int index = 0; index < kHeadDim / 2; ++index) {
      float& sum = running.output[index / 4][index % 4];
      sum = merges[index / 2 % 2](output[index], sum);
    }
#pragma unroll
    for (int query = 0; query < 2; ++query) {
      const float total = merges[query](weight[query], running.total_weight(query));
      running.weight_sums[query] = lane_index() % 4 == 0 ? total : 0;
      running.largest[query] = merges[query].largest;
    }
  }
};

template <typename Tile>
__global__ void __launch_bounds__(kThreads, 2) prefill_kernel(const __grid_constant__ typename Tile::Call call) {
  using T = typename Tile::T;
  using Staging = QueryStaging<Tile>;
  constexpr int kHeadDim = Tile::kHeadDim;
  constexpr int kQueries = sm80_tile_queries(kHeadDim);
  constexpr int kSets = kQueries / (16 * kWarps);
  extern __shared__ __align__(128) std::byte shared[];
  const Tile tile(call);
  wait_for_inputs();
  if (tile.unused()) return;

  const int first_query = warp_index() * kSets * 16;
  const uint32_t keys = shared_address(shared) + kQueries * Staging::kRowBytes;
  const uint32_t values = keys + kPageTokens * Staging::kRowBytes;
  const int pages = ceil_div(tile.visible_keys(kQueries - 1), kPageTokens);
  const int seen_by_all = tile.visible_keys(0);

  KeyPage<T> page = tile.page(0);
  fetch_page<kHeadDim>(keys, page, page.keys);
#pragma unroll 1
  for (int set = 0; set < kSets; ++set) Staging(tile, shared, first_query + 16 * set).load();

  RunningAttention<kHeadDim> running[kSets];
  EarlierSpans<kHeadDim> in_local_memory[kSets];
  EarlierSpans<kHeadDim>* earlier = in_local_memory;
  bool has_earlier = false;
  int span_end = tile.span_end(0);
  for (int index = 0; index < pages; ++index) {
    wait_for_copies<0>();
    __syncthreads();
    fetch_page<kHeadDim>(values, page, page.values);
    page = tile.page(min(index + 1, pages - 1));
    Scores<kPageTokens> scores[kSets] = {};
    add_scores<T, kHeadDim, kPageTokens>(scores, Staging(tile, shared, first_query).address(), keys);

    wait_for_copies<0>();
    __syncthreads();
    if (index + 1 < pages) fetch_page<kHeadDim>(keys, page, page.keys);
    const int first_key = index * kPageTokens;
    const int passed = first_key + tile.window();
    if (first_key + kPageTokens > seen_by_all || (tile.window() != 0 && passed < seen_by_all + kQueries)) {
#pragma unroll
      for (int set = 0; set < kSets; ++set) {
        const int query = first_query + 16 * set + lane_index() / 4;
        mask_scores<kPageTokens>(scores[set],
                                 {tile.visible_keys(query) - first_key, tile.visible_keys(query + 8) - first_key});
        if (tile.window() == 0) continue;
        mask_early_scores<kPageTokens>(scores[set],
                                       {tile.keys_up_to(query) - passed, tile.keys_up_to(query + 8) - passed});
      }
    }
#pragma unroll
    for (int set = 0; set < kSets; ++set) {
      running[set].template weigh<kPageTokens>(scores[set], tile.score_scale());
      running[set].rescale_output();
    }
    add_values<T, kHeadDim, kPageTokens>(running, scores, values);

    if (span_end < 0 || (index + 1 < span_end && index + 1 < pages)) continue;
    asm("" : "+l"(earlier));  // Hiding the address keeps these out of the registers.
#pragma unroll
    for (int set = 0; set < kSets; ++set) {
      if (has_earlier) earlier[set].merge_into(running[set]);
      if (index + 1 < pages) earlier[set].take(running[set]);
    }
    has_earlier = true;
    span_end = tile.span_end(index + 1);
  }

#pragma unroll
  for (int set = 0; set < kSets; ++set) Staging(tile, shared, first_query + 16 * set).store(running[set]);
}

template <typename Tile>
void launch(Launcher& launcher, const typename Tile::Call& call) {
  constexpr int kSharedBytes = (sm80_tile_queries(Tile::kHeadDim) + 2 * kPageTokens) * kStagedRowBytes<Tile::kHeadDim>;
  launcher.launch(prefill_kernel<Tile>, {dim3(Tile::blocks(call)), kThreads, kSharedBytes}, call);
}

}  // namespace

void attend_prefill_sm80(Launcher& launcher, const AttentionCall& call) {
  with_heads(call.shape.compute_type, call.shape.head_dim,
             [&]<typename T, typename HeadDim>(T, HeadDim) { launch<PromptTile<T, HeadDim::value>>(launcher, call); });
}

void attend_shared_sm80(Launcher& launcher, const AttentionCall& call) {
  with_heads(call.shape.compute_type, call.shape.head_dim, [&]<typename T, typename HeadDim>(T, HeadDim) {
    launch<SharedKeysTile<T, HeadDim::value>>(launcher, call);
  });
}

void attend_spans_sm80(Launcher& launcher, const SpanAttentionCall& call) {
  with_span_heads(call.qkv.type, call.head_dim(), [&]<typename T, typename HeadDim>(T, HeadDim) {
    launch<SpanTile<T, HeadDim::value>>(launcher, call);
  });
}

void attend_texts_sm80(Launcher& launcher, const TextAttentionCall& call) {
  with_type(call.qkv.type, [&]<typename T>(T) {
    if (call.head_dim() == 32) return launch<PackedTile<T, 32>>(launcher, call);
    launch<PackedTile<T, 64>>(launcher, call);
  });
}

}  // namespace tailrace::cuda
