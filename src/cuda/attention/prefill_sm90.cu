// Attention for many queries by wgmma, two pages at a time. One producer thread drives the copy engine, and each of two
// warpgroups takes 64 queries. A warpgroup weighs one run of keys while the tensor cores add the last run's values, and
// the two take turns to start their products, so that one's softmax falls under the other's products.
#include "cuda/attention/query_tiles.cuh"
#include "cuda/attention/staging.cuh"
#include "cuda/wgmma.cuh"

namespace tailrace::cuda {
namespace {

constexpr int kConsumerWarps = kTileQueries / 16;
constexpr int kConsumerThreads = kConsumerWarps * kWarpLanes;
constexpr int kRunPages = 2;
constexpr int kRunKeys = kRunPages * kPageTokens;
/// A last run of up to this many keys gets narrow products. An image's class token leaves a run of one.
constexpr int kTailKeys = 16;
/// Keys and values take turns in one ring.
constexpr int kStages = 6;
/// The boxes of all a run's keys, for kBoxColumns of their dimensions.
constexpr int kColumnBytes = kRunKeys * kBoxRowBytes;

template <typename Call>
struct Arguments {
  CUtensorMap keys_and_values;
  Call call;
};

template <int kHeadSize>
struct Layout {
  static constexpr int kStageBytes = kRunKeys * kHeadSize * 2;
  static constexpr int kQueriesOffset = kStages * kStageBytes;
  static constexpr int kBarriersOffset = kQueriesOffset + kTileQueries * kHeadSize * 2;
  static constexpr int kBytes = kBarriersOffset + StageRing::kBarrierBytes;
};

template <typename Tile>
__device__ void produce(const CUtensorMap& map, const Tile& tile, uint32_t stages, StageRing ring, int pages) {
  constexpr int kStageBytes = Layout<Tile::kHeadSize>::kStageBytes;
  for (int first_page = 0; first_page < pages; first_page += kRunPages) {
    BoxPlace keys[kRunPages];
    // A run past the last page repeats it, under the mask.
#pragma unroll
    for (int page = 0; page < kRunPages; ++page) keys[page] = tile.key_box(min(first_page + page, pages - 1));
#pragma unroll
    for (int values = 0; values < 2; ++values, ring.advance()) {
      ring.wait_until_empty();
      ring.expect(kStageBytes);
#pragma unroll
      for (int page = 0; page < kRunPages; ++page) {
        BoxPlace box = values == 0 ? keys[page] : tile.value_box(keys[page]);
#pragma unroll
        for (int column = 0; column < Tile::kHeadSize / kBoxColumns; ++column, box.column += kBoxColumns) {
          copy_box(stages + ring.stage() * kStageBytes + column * kColumnBytes + page * kPageTokens * kBoxRowBytes, map,
                   box, ring.full_barrier());
        }
      }
    }
  }
}

/// Unless `paired`, the second warpgroup has no queries and has left.
template <typename Tile>
__device__ void consume(const Tile& tile, std::byte* shared, StageRing ring, int warp, bool paired) {
  using T = typename Tile::T;
  constexpr int kHeadSize = Tile::kHeadSize;
  using Shared = Layout<kHeadSize>;
  const QueryStaging<Tile> staging(tile, shared + Shared::kQueriesOffset, 16 * warp);
  staging.load();
  uint4 queries[kHeadSize / 16];
#pragma unroll
  for (int step = 0; step < kHeadSize / 16; ++step) queries[step] = load_queries<kHeadSize>(staging.address(), step);
  const int seen_by_all = tile.visible_keys(16 * warp);
  const int visible[2] = {tile.visible_keys(16 * warp + lane_index() / 4),
                          tile.visible_keys(16 * warp + lane_index() / 4 + 8)};

  RunningAttention<kHeadSize> running;
  Scores<kRunKeys> scores;
  uint4 weights[kRunKeys / 16];

  const auto take_stage = [&] {
    ring.wait_until_full();
    const int stage = ring.stage();
    ring.advance();
    return stage;
  };
  const auto start_scores = [&](auto& scores, int stage) {
    const uint64_t keys = describe_operand(shared_address(shared) + stage * Shared::kStageBytes);
    pin(scores);
    begin_products();
    multiply_add_async<T, false>(scores, queries[0], keys);
#pragma unroll
    for (int step = 1; step < kHeadSize / 16; ++step) {
      const int offset = 16 * step / kBoxColumns * kColumnBytes + 16 * step % kBoxColumns * 2;
      multiply_add_async<T>(scores, queries[step], keys + offset / 16);
    }
    commit_products();
  };
  const auto start_values = [&](int stage, int keys = kRunKeys) {
    const uint64_t values = describe_operand(shared_address(shared) + stage * Shared::kStageBytes, kColumnBytes);
    pin(running.output);
    pin(weights);
    begin_products();
#pragma unroll
    for (int step = 0; step < keys / 16; ++step) {
      multiply_add_async<T, true, true>(running.output, weights[step], values + 16 * step * kBoxRowBytes / 16);
    }
    commit_products();
  };
  const auto weigh = [&](auto& scores, int first_key) {
    constexpr int kKeys = 8 * std::extent_v<std::remove_reference_t<decltype(scores)>>;
    pin(scores);
    if (first_key + kKeys > seen_by_all) mask_scores<kKeys>(scores, {visible[0] - first_key, visible[1] - first_key});
    if (const int passed = first_key + tile.window(); tile.window() != 0 && passed < seen_by_all + 16)
      mask_early_scores<kKeys>(scores, {visible[0] - passed, visible[1] - passed});
    running.template weigh<kKeys>(scores);
  };
  const auto pack_weights = [&] {
#pragma unroll
    for (int step = 0; step < kRunKeys / 16; ++step) weights[step] = weights_operand<T, kRunKeys>(scores, step);
  };

  const Turns turns(warp / kWarpgroupWarps);
  int key_stage = take_stage();
  start_scores(scores, key_stage);
  wait_for_products<0>();
  ring.release(key_stage);
  weigh(scores, 0);
  pack_weights();
  int value_stage = take_stage();

  const int key_count = tile.visible_keys(kTileQueries - 1);
  int first_key = kRunKeys;
  for (; first_key + kTailKeys < key_count; first_key += kRunKeys) {
    key_stage = take_stage();
    if (paired) turns.take();
    start_scores(scores, key_stage);
    start_values(value_stage);
    if (paired) turns.pass();
    wait_for_products<1>();
    ring.release(key_stage);
    weigh(scores, first_key);
    pin(scores);
    // Waiting here also keeps the assembler from moving the wait for the values ahead of the softmax.
    const int next_value_stage = take_stage();
    wait_for_products<0>();
    pin(running.output);
    pin(weights);
    ring.release(value_stage);
    value_stage = next_value_stage;
    running.rescale_output();
    pack_weights();
  }

  start_values(value_stage);
  wait_for_products<0>();
  pin(running.output);
  pin(weights);
  if (first_key < key_count) {
    Scores<kTailKeys> tail;
    start_scores(tail, take_stage());
    wait_for_products<0>();
    weigh(tail, first_key);
    running.rescale_output();
    weights[0] = weights_operand<T, kTailKeys>(tail, 0);
    start_values(take_stage(), kTailKeys);
    wait_for_products<0>();
    pin(running.output);
  }
  if (paired && warp < kWarpgroupWarps) turns.take();  // The turn that would be left over.
  staging.store(running);
}

template <typename Tile>
__global__ void __launch_bounds__(kConsumerThreads + kWarpgroupThreads, 1)
    prefill_kernel(const __grid_constant__ Arguments<typename Tile::Call> arguments) {
  extern __shared__ __align__(1024) std::byte shared[];
  const Tile tile(arguments.call);
  const StageRing ring(shared_address(shared) + Layout<Tile::kHeadSize>::kBarriersOffset, kStages);
  let_next_kernel_start();
  if (threadIdx.x == kConsumerThreads) prefetch_map(arguments.keys_and_values);
  const bool paired = tile.output(kTileQueries / 2) != nullptr;
  if (threadIdx.x == 0) ring.initialize(paired ? kConsumerWarps : kWarpgroupWarps);
  __syncthreads();
  wait_for_inputs();
  if (tile.unused()) return;

  const int warp = warp_index();
  const int pages = ceil_div(tile.visible_keys(kTileQueries - 1), kPageTokens);
  if (warp >= kConsumerWarps) {
    give_up_registers<24>();
    if (warp == kConsumerWarps && elect_one())
      produce(arguments.keys_and_values, tile, shared_address(shared), ring, pages);
  } else if (paired || warp < kWarpgroupWarps) {
    take_registers<240>();
    consume(tile, shared, ring, warp, paired);
  }
}

template <template <typename, int> class Tile, typename Call>
void launch(Launcher& launcher, DType type, int head_size, const CUtensorMap& keys_and_values, const Call& call) {
  with_heads(type, head_size, [&]<typename T, typename HeadSize>(T, HeadSize) {
    launcher.launch(prefill_kernel<Tile<T, HeadSize::value>>,
                    {dim3(call.query_tiles()), kConsumerThreads + kWarpgroupThreads, Layout<HeadSize::value>::kBytes},
                    {keys_and_values, call});
  });
}

}  // namespace

void attend_prefill_sm90(Launcher& launcher, BoxDescriber& describer, const AttentionCall& call, int cache_pages) {
  const AttentionShape& shape = call.shape;
  const CUtensorMap cache = describer.describe_matrices(call.wide_cache, cache_pages * shape.kv_heads * 2, kPageTokens,
                                                        shape.head_size, kPageTokens);
  launch<PromptTile>(launcher, shape.compute_type, shape.head_size, cache, call);
}

void attend_pictures_sm90(Launcher& launcher, BoxDescriber& describer, const PictureAttentionCall& call) {
  const CUtensorMap rows =
      describer.describe_matrices(call.qkv.data, call.pictures(), call.tokens, call.qkv.width, kPageTokens);
  launch<PictureTile>(launcher, call.qkv.type, call.head_size(), rows, call);
}

}  // namespace tailrace::cuda
