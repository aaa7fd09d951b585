// Causal attention by mma.sync, a page at a time. A warp takes 32 queries. Values load while the scores are made, and the
// next keys while the values are added.
#include "cuda/attention/prefill_tile.cuh"

namespace tailrace::cuda {
namespace {

constexpr int kSets = 2;
constexpr int kThreads = kTileQueries / (16 * kSets) * kWarpLanes;

template <int kHeadSize>
constexpr int kSharedBytes = (kTileQueries + 2 * kPageTokens) * kHeadSize * 2;

template <typename T, int kHeadSize>
__device__ __forceinline__ void fetch_page(uint32_t destination, const T* source) {
  constexpr int kVectors = kHeadSize / kVectorValues;
#pragma unroll
  for (int first = 0; first < kPageTokens * kVectors; first += kThreads) {
    const int row = first / kVectors + threadIdx.x / kVectors;
    copy_async(destination + swizzled_offset<kHeadSize * 2>(row, threadIdx.x % kVectors),
               source + (first + threadIdx.x) * kVectorValues);
  }
  commit_copies();
}

template <typename T, int kHeadSize>
__global__ void __launch_bounds__(kThreads, 2) prefill_kernel(const __grid_constant__ AttentionCall call) {
  using Tile = PrefillTile<T, kHeadSize>;
  extern __shared__ __align__(128) std::byte shared[];
  const Tile tile(call);
  wait_for_inputs();
  if (tile.unused()) return;

  const int first_query = warp_index() * kSets * 16;
  std::byte* staging = shared + first_query * Tile::Head::kRowBytes;
  const uint32_t keys = shared_address(shared) + kTileQueries * Tile::Head::kRowBytes;
  const uint32_t values = keys + kPageTokens * Tile::Head::kRowBytes;
  const int pages = ceil_div(tile.visible_keys(kTileQueries - 1), kPageTokens);
  const int seen_by_all = tile.visible_keys(0);

  const T* page_keys = pages > 0 ? tile.keys(0) : nullptr;
  if (pages > 0) fetch_page<T, kHeadSize>(keys, page_keys);
#pragma unroll 1
  for (int set = 0; set < kSets; ++set) {
    tile.stage_queries(first_query + 16 * set, shared_address(staging) + set * Tile::kBytesOf16);
  }

  RunningAttention<kHeadSize> running[kSets];
  for (int page = 0; page < pages; ++page) {
    wait_for_copies<0>();
    __syncthreads();
    fetch_page<T, kHeadSize>(values, page_keys + Tile::Head::kValuesOffset);
    if (page + 1 < pages) page_keys = tile.keys(page + 1);
    Scores<kPageTokens> scores[kSets] = {};
    add_scores<T, kHeadSize, kPageTokens>(scores, shared_address(staging), keys);

    wait_for_copies<0>();
    __syncthreads();
    if (page + 1 < pages) fetch_page<T, kHeadSize>(keys, page_keys);
    const int first_key = page * kPageTokens;
    if (first_key + kPageTokens > seen_by_all) {
#pragma unroll
      for (int set = 0; set < kSets; ++set) {
        const int query = first_query + 16 * set + lane_index() / 4;
        mask_scores<kPageTokens>(scores[set],
                                 {tile.visible_keys(query) - first_key, tile.visible_keys(query + 8) - first_key});
      }
    }
#pragma unroll
    for (int set = 0; set < kSets; ++set) {
      running[set].template weigh<kPageTokens>(scores[set]);
      running[set].rescale_output();
    }
    add_values<T, kHeadSize, kPageTokens>(running, scores, values);
  }

#pragma unroll
  for (int set = 0; set < kSets; ++set) {
    tile.store_results(first_query + 16 * set, running[set], staging + set * Tile::kBytesOf16);
  }
}

}  // namespace

void attend_prefill_sm80(Launcher& launcher, const AttentionCall& call) {
  with_heads(call.shape, [&]<typename T, typename HeadSize>(T, HeadSize) {
    launcher.launch(prefill_kernel<T, HeadSize::value>,
                    {dim3(call.plan.tile_count * call.shape.kv_heads), kThreads, kSharedBytes<HeadSize::value>}, call);
  });
}

}  // namespace tailrace::cuda
