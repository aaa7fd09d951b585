// Hopper's attention over the KV cache, for prompts and shared prefixes. A block takes one tile.
#include "cuda/attention/flash_sm90.cuh"

namespace tailrace::cuda {
namespace {

using namespace hopper_attention;

/// Unless `paired`, the second warpgroup has left.
template <typename Tile>
__device__ void consume(const Tile& tile, std::byte* shared, StageRing ring, int warp, bool paired) {
  const QueryStaging<Tile> staging(tile, shared + Layout<Tile::kHeadDim>::kQueriesOffset, 16 * warp);
  staging.load();
  const Turns turns(warp / kWarpgroupWarps);
  attend(tile, staging, shared_address(shared), ring, warp, turns, paired, [] {});
  if (paired && warp < kWarpgroupWarps) turns.take();  // The turn that would be left over.
}

template <typename Tile>
__global__ void __launch_bounds__(kConsumerThreads + kWarpgroupThreads, 1)
    prefill_kernel(const __grid_constant__ Arguments<typename Tile::Call> arguments) {
  extern __shared__ __align__(1024) std::byte shared[];
  const Tile tile(arguments.call);
  StageRing ring(shared_address(shared) + Layout<Tile::kHeadDim>::kBarriersOffset, Layout<Tile::kHeadDim>::kStages);
  let_next_kernel_start();
  if (threadIdx.x == kConsumerThreads) prefetch_map(arguments.keys_and_values);
  const bool paired = tile.output(kTileQueries / 2) != nullptr;
  if (threadIdx.x == 0) ring.initialize(paired ? kConsumerWarps : kWarpgroupWarps);
  __syncthreads();
  const int warp = warp_index();
  if (warp < kConsumerWarps || !tile.has_old_keys()) wait_for_inputs();
  if (tile.unused()) return;

  if (warp >= kConsumerWarps) {
    give_up_registers<24>();
    if (warp == kConsumerWarps && elect_one()) produce(arguments.keys_and_values, tile, shared_address(shared), ring);
  } else if (paired || warp < kWarpgroupWarps) {
    take_registers<240>();
    consume(tile, shared, ring, warp, paired);
  }
}

template <typename Tile>
void launch(Launcher& launcher, const CUtensorMap& keys_and_values, const typename Tile::Call& call) {
  const int tiles = Tile::blocks(call);
  launcher.launch(prefill_kernel<Tile>,
                  {dim3(tiles), kConsumerThreads + kWarpgroupThreads, Layout<Tile::kHeadDim>::kBytes},
                  {keys_and_values, call, tiles});
}

template <template <typename, int> typename Tile>
void launch_over_cache(Launcher& launcher, TensorMaps& tensor_maps, const AttentionCall& call, int cache_pages) {
  const AttentionShape& shape = call.shape;
  const CUtensorMap cache = tensor_maps.describe_matrices(call.wide_cache, cache_pages * shape.kv_heads * 2,
                                                          kPageTokens, shape.head_dim, kPageTokens);
  with_heads(shape.compute_type, shape.head_dim,
             [&]<typename T, typename HeadDim>(T, HeadDim) { launch<Tile<T, HeadDim::value>>(launcher, cache, call); });
}

}  // namespace

void attend_prefill_sm90(Launcher& launcher, TensorMaps& tensor_maps, const AttentionCall& call, int cache_pages) {
  launch_over_cache<PromptTile>(launcher, tensor_maps, call, cache_pages);
}

void attend_shared_sm90(Launcher& launcher, TensorMaps& tensor_maps, const AttentionCall& call, int cache_pages) {
  launch_over_cache<SharedKeysTile>(launcher, tensor_maps, call, cache_pages);
}

}  // namespace tailrace::cuda
