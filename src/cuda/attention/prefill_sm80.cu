// Attention for many queries by mma.sync, a page at a time. A warp takes 32 queries. Values load while the scores are
// made, and the next keys while the values are added.
#include "cuda/attention/query_tiles.cuh"
#include "cuda/attention/staging.cuh"

namespace tailrace::cuda {
namespace {

constexpr int kSets = 2;
constexpr int kThreads = kTileQueries / (16 * kSets) * kWarpLanes;

/// `source` is the page's keys or its values.
template <int kHeadSize, typename T>
__device__ __forceinline__ void fetch_page(uint32_t destination, const KeyPage<T>& page, const T* source) {
  constexpr int kVectors = kHeadSize / kVectorValues;
  const int vector = threadIdx.x % kVectors;
  const int own_row = threadIdx.x % kThreads / kVectors;
  destination += swizzled_offset<kHeadSize * 2>(own_row, vector);
#pragma unroll
  for (int first = 0; first < kPageTokens; first += kThreads / kVectors) {
    copy_async(destination + first * kHeadSize * 2,
               source + min(first + own_row, page.rows - 1) * page.pitch + vector * kVectorValues);
  }
  commit_copies();
}

/// Attention over the fixed spans that are finished.
template <int kHeadSize>
struct EarlierSpans {
  float output[kHeadSize / 2];
  float largest[2];
  float weight[2];

  __device__ __forceinline__ void take(RunningAttention<kHeadSize>& running) {
#pragma unroll
    for (int index = 0; index < kHeadSize / 2; ++index) output[index] = running.output[index / 4][index % 4];
#pragma unroll
    for (int query = 0; query < 2; ++query) {
      largest[query] = running.largest[query];
      weight[query] = running.total_weight(query);
    }
    running = {};
  }

  __device__ __forceinline__ void merge_into(RunningAttention<kHeadSize>& running) const {
    const SpanMerge merges[2] = {{largest[0], running.largest[0]}, {largest[1], running.largest[1]}};
#pragma unroll
    for (int index = 0; index < kHeadSize / 2; ++index) {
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
  constexpr int kHeadSize = Tile::kHeadSize;
  extern __shared__ __align__(128) std::byte shared[];
  const Tile tile(call);
  wait_for_inputs();
  if (tile.unused()) return;

  const int first_query = warp_index() * kSets * 16;
  const uint32_t keys = shared_address(shared) + kTileQueries * Staging::kRowBytes;
  const uint32_t values = keys + kPageTokens * Staging::kRowBytes;
  const int pages = ceil_div(tile.visible_keys(kTileQueries - 1), kPageTokens);
  const int seen_by_all = tile.visible_keys(0);

  KeyPage<T> page = tile.page(0);
  fetch_page<kHeadSize>(keys, page, page.keys);
#pragma unroll 1
  for (int set = 0; set < kSets; ++set) Staging(tile, shared, first_query + 16 * set).load();

  RunningAttention<kHeadSize> running[kSets];
  EarlierSpans<kHeadSize> in_local_memory[kSets];
  EarlierSpans<kHeadSize>* earlier = in_local_memory;
  bool has_earlier = false;
  int span_end = tile.span_end(0);
  for (int index = 0; index < pages; ++index) {
    wait_for_copies<0>();
    __syncthreads();
    fetch_page<kHeadSize>(values, page, page.values);
    page = tile.page(min(index + 1, pages - 1));
    Scores<kPageTokens> scores[kSets] = {};
    add_scores<T, kHeadSize, kPageTokens>(scores, Staging(tile, shared, first_query).address(), keys);

    wait_for_copies<0>();
    __syncthreads();
    if (index + 1 < pages) fetch_page<kHeadSize>(keys, page, page.keys);
    const int first_key = index * kPageTokens;
    const int passed = first_key + tile.window();
    if (first_key + kPageTokens > seen_by_all || (tile.window() != 0 && passed < seen_by_all + kTileQueries)) {
#pragma unroll
      for (int set = 0; set < kSets; ++set) {
        const int query = first_query + 16 * set + lane_index() / 4;
        const int visible[2] = {tile.visible_keys(query), tile.visible_keys(query + 8)};
        mask_scores<kPageTokens>(scores[set], {visible[0] - first_key, visible[1] - first_key});
        if (tile.window() != 0) mask_early_scores<kPageTokens>(scores[set], {visible[0] - passed, visible[1] - passed});
      }
    }
#pragma unroll
    for (int set = 0; set < kSets; ++set) {
      running[set].template weigh<kPageTokens>(scores[set]);
      running[set].rescale_output();
    }
    add_values<T, kHeadSize, kPageTokens>(running, scores, values);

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

template <template <typename, int> class Tile, typename Call>
void launch(Launcher& launcher, DType type, int head_size, const Call& call) {
  with_heads(type, head_size, [&]<typename T, typename HeadSize>(T, HeadSize) {
    launcher.launch(prefill_kernel<Tile<T, HeadSize::value>>,
                    {dim3(call.query_tiles()), kThreads, (kTileQueries + 2 * kPageTokens) * head_size * 2}, call);
  });
}

}  // namespace

void attend_prefill_sm80(Launcher& launcher, const AttentionCall& call) {
  launch<PromptTile>(launcher, call.shape.compute_type, call.shape.head_size, call);
}

void attend_pictures_sm80(Launcher& launcher, const PictureAttentionCall& call) {
  launch<PictureTile>(launcher, call.qkv.type, call.head_size(), call);
}

}  // namespace tailrace::cuda
