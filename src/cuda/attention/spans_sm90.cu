// Hopper's attention for images and an encoder's texts. Their tiles are many, short and much alike, so persistent
// blocks walk them, and the next tile loads while one ends.
#include <algorithm>
#include <numeric>

#include "cuda/attention/flash_sm90.cuh"
#include "cuda/encoder/text_tile.cuh"

namespace tailrace::cuda {
namespace {

using namespace hopper_attention;

template <typename Tile>
__device__ void consume(const Arguments<typename Tile::Call>& arguments, std::byte* shared, StageRing ring, int warp) {
  const Turns turns(warp / kWarpgroupWarps);
  typename QueryStaging<Tile>::Vectors queries;
  const auto fetch_queries = [&](int index) {
    QueryStaging<Tile>::fetch(Tile(arguments.call, min(index, arguments.tiles - 1)), 16 * warp, queries);
  };
  fetch_queries(blockIdx.x);
#pragma unroll 1
  for (int index = blockIdx.x; index < arguments.tiles; index += gridDim.x) {
    const Tile tile(arguments.call, index);
    const bool paired = __shfl_sync(kAllLanes, tile.output(kTileQueries / 2) != nullptr, 0);
    if (paired || warp < kWarpgroupWarps) {
      const QueryStaging<Tile> staging(tile, shared + Layout<Tile::kHeadDim>::kQueriesOffset, 16 * warp);
      __syncwarp();  // The last tile's results have left this memory.
      staging.stage(queries);
      attend(tile, staging, shared_address(shared), ring, warp, turns, paired,
             [&] { fetch_queries(index + gridDim.x); });
      continue;
    }
    // A warpgroup without queries only lets the keys and values pass.
    fetch_queries(index + gridDim.x);
    const int runs = ceil_div(tile.visible_keys(kTileQueries - 1), Layout<Tile::kHeadDim>::kRunKeys);
    for (int left = 2 * runs; left > 0; --left, ring.advance()) {
      ring.wait_until_full();
      __syncwarp();
      ring.release(ring.stage());
    }
  }
  if (warp < kWarpgroupWarps) turns.take();  // The turn that would be left over.
}

template <typename Tile>
__global__ void __launch_bounds__(kConsumerThreads + kWarpgroupThreads, 1)
    spans_kernel(const __grid_constant__ Arguments<typename Tile::Call> arguments) {
  extern __shared__ __align__(1024) std::byte shared[];
  StageRing ring(shared_address(shared) + Layout<Tile::kHeadDim>::kBarriersOffset, Layout<Tile::kHeadDim>::kStages);
  let_next_kernel_start();
  if (threadIdx.x == kConsumerThreads) prefetch_map(arguments.keys_and_values);
  if (threadIdx.x == 0) ring.initialize(kConsumerWarps);
  __syncthreads();
  wait_for_inputs();

  const int warp = warp_index();
  if (warp < kConsumerWarps) {
    take_registers<232>();
    consume<Tile>(arguments, shared, ring, warp);
    return;
  }
  give_up_registers<40>();
  if (warp != kConsumerWarps || !elect_one()) return;
#pragma unroll 1
  for (int index = blockIdx.x; index < arguments.tiles; index += gridDim.x) {
    produce(arguments.keys_and_values, Tile(arguments.call, index), shared_address(shared), ring);
  }
}

/// Every `period`th tile may be a short one, and the blocks share those evenly.
template <typename Tile>
void launch(Launcher& launcher, const CUtensorMap& keys_and_values, const typename Tile::Call& call, int period) {
  const int tiles = Tile::blocks(call);
  int blocks = std::min(tiles, launcher.limits().multiprocessors);
  while (blocks < tiles && std::gcd(blocks, period) > 1) --blocks;
  launcher.launch(spans_kernel<Tile>,
                  {dim3(blocks), kConsumerThreads + kWarpgroupThreads, Layout<Tile::kHeadDim>::kBytes},
                  {keys_and_values, call, tiles});
}

}  // namespace

void attend_spans_sm90(Launcher& launcher, TensorMaps& tensor_maps, const SpanAttentionCall& call) {
  const int length = call.runs[0].length;
  const CUtensorMap rows =
      tensor_maps.describe_matrices(call.qkv.data, call.qkv.count / length, length, call.qkv.width, kPageTokens);
  with_span_heads(call.qkv.type, call.head_dim(), [&]<typename T, typename HeadDim>(T, HeadDim) {
    const int last_queries = (length - 1) % kTileQueries + 1;
    launch<SpanTile<T, HeadDim::value>>(launcher, rows, call,
                                        last_queries <= kTileQueries / 2 ? ceil_div(length, kTileQueries) : 1);
  });
}

void attend_texts_sm90(Launcher& launcher, TensorMaps& tensor_maps, const TextAttentionCall& call) {
  const CUtensorMap rows = tensor_maps.describe_matrices(call.qkv.data, 1, call.qkv.count, call.qkv.width, kPageTokens);
  with_type(call.qkv.type, [&]<typename T>(T) { launch<PackedTile<T, 64>>(launcher, rows, call, 1); });
}

}  // namespace tailrace::cuda
