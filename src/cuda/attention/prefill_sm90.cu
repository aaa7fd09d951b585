// Causal attention by wgmma, two pages at a time. One producer thread drives the copy engine, and each of two warpgroups
// takes 64 queries. A warpgroup weighs one run of keys while the tensor cores add the last run's values, and the two
// take turns to start their products, so that one's softmax falls under the other's products.
#include "cuda/attention/prefill_tile.cuh"
#include "cuda/hopper.cuh"
#include "cuda/tune.h"

namespace tailrace::cuda {
namespace {

constexpr int kConsumerWarps = kTileQueries / 16;
constexpr int kConsumerThreads = kConsumerWarps * kWarpLanes;
constexpr int kRunPages = 2;
constexpr int kRunKeys = kRunPages * kPageTokens;
/// Keys and values take turns in one ring.
constexpr int kStages = 6;
constexpr int kBoxRowBytes = kBoxColumns * 2;
/// The boxes of all a run's keys, for kBoxColumns of their dimensions.
constexpr int kColumnBytes = kRunKeys * kBoxRowBytes;

struct Arguments {
  CUtensorMap cache;
  AttentionCall call;
  int turns;
};

template <int kHeadSize>
struct Layout {
  static constexpr int kStageBytes = kRunKeys * kHeadSize * 2;
  static constexpr int kQueriesOffset = kStages * kStageBytes;
  static constexpr int kBarriersOffset = kQueriesOffset + kTileQueries * kHeadSize * 2;
  static constexpr int kBytes = kBarriersOffset + StageRing::kBarrierBytes;
};

template <typename T, int kHeadSize>
__device__ void produce(const Arguments& arguments, const PrefillTile<T, kHeadSize>& tile, uint32_t stages,
                        StageRing ring, int pages) {
  for (int first_page = 0; first_page < pages; first_page += kRunPages) {
    int first_rows[kRunPages];
#pragma unroll
    for (int page = 0; page < kRunPages; ++page) {
      // A run past the last page repeats it, under the mask.
      const int in_pool = tile.page(min(first_page + page, pages - 1));
      first_rows[page] = (in_pool * arguments.call.shape.kv_heads + tile.kv_head()) * 2 * kPageTokens;
    }
    for (int values = 0; values < 2; ++values, ring.advance()) {
      ring.wait_until_empty();
      ring.expect(Layout<kHeadSize>::kStageBytes);
      const uint32_t stage = stages + ring.stage() * Layout<kHeadSize>::kStageBytes;
#pragma unroll
      for (int page = 0; page < kRunPages; ++page) {
#pragma unroll
        for (int column = 0; column < kHeadSize / kBoxColumns; ++column) {
          copy_box(stage + column * kColumnBytes + page * kPageTokens * kBoxRowBytes, arguments.cache,
                   column * kBoxColumns, first_rows[page] + values * kPageTokens, ring.full_barrier());
        }
      }
    }
  }
}

/// Lets the two warpgroups through in turn, the first one first. Barrier 0 is the whole block's.
class Turns {
 public:
  __device__ Turns(int warpgroup, bool on) : own_(1 + warpgroup), other_(2 - warpgroup), on_(on) {
    if (warpgroup == 1) pass();
  }

  __device__ void take() const { if (on_) asm volatile("bar.sync %0, %1;" ::"r"(own_), "n"(kConsumerThreads) : "memory"); }
  __device__ void pass() const { if (on_) asm volatile("bar.arrive %0, %1;" ::"r"(other_), "n"(kConsumerThreads) : "memory"); }

  /// Takes the turn that would otherwise be left over.
  __device__ void finish() const {
    if (own_ == 1) take();
  }

 private:
  int own_;
  int other_;
  bool on_;
};

template <typename T, int kHeadSize>
__device__ void consume(const PrefillTile<T, kHeadSize>& tile, std::byte* shared, StageRing ring, int pages, int warp, bool take_turns) {
  using Shared = Layout<kHeadSize>;
  std::byte* staging = shared + Shared::kQueriesOffset + warp * tile.kBytesOf16;
  tile.stage_queries(16 * warp, shared_address(staging));
  uint4 queries[kHeadSize / 16];
#pragma unroll
  for (int step = 0; step < kHeadSize / 16; ++step) queries[step] = load_queries<kHeadSize>(shared_address(staging), step);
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
  const auto start_scores = [&](int stage) {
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
  const auto start_values = [&](int stage) {
    const uint64_t values = describe_operand(shared_address(shared) + stage * Shared::kStageBytes, kColumnBytes);
    pin(running.output);
    pin(weights);
    begin_products();
#pragma unroll
    for (int step = 0; step < kRunKeys / 16; ++step) {
      multiply_add_async<T, true, true>(running.output, weights[step], values + 16 * step * kBoxRowBytes / 16);
    }
    commit_products();
  };
  const auto weigh = [&](int first_key) {
    pin(scores);
    if (first_key + kRunKeys > seen_by_all) mask_scores<kRunKeys>(scores, {visible[0] - first_key, visible[1] - first_key});
    running.template weigh<kRunKeys>(scores);
  };
  const auto pack_weights = [&] {
#pragma unroll
    for (int step = 0; step < kRunKeys / 16; ++step) weights[step] = weights_operand<T, kRunKeys>(scores, step);
  };

  if (pages > 0) {
    const Turns turns(warp / kWarpgroupWarps, take_turns);
    int key_stage = take_stage();
    start_scores(key_stage);
    wait_for_products<0>();
    ring.release(key_stage);
    weigh(0);
    pack_weights();
    int value_stage = take_stage();

    for (int first_key = kRunKeys; first_key < pages * kPageTokens; first_key += kRunKeys) {
      key_stage = take_stage();
      turns.take();
      start_scores(key_stage);
      start_values(value_stage);
      turns.pass();
      wait_for_products<1>();
      ring.release(key_stage);
      weigh(first_key);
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
    turns.finish();
  }
  tile.store_results(16 * warp, running, staging);
}

template <typename T, int kHeadSize>
__global__ void __launch_bounds__(kConsumerThreads + kWarpgroupThreads, 1)
    prefill_kernel(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) std::byte shared[];
  const PrefillTile<T, kHeadSize> tile(arguments.call);
  const StageRing ring(shared_address(shared) + Layout<kHeadSize>::kBarriersOffset, kStages);
  let_next_kernel_start();
  if (threadIdx.x == 0) ring.initialize(kConsumerWarps);
  __syncthreads();
  wait_for_inputs();
  if (tile.unused()) return;

  const int warp = warp_index();
  const int pages = ceil_div(tile.visible_keys(kTileQueries - 1), kPageTokens);
  if (warp >= kConsumerWarps) {
    give_up_registers<24>();
    if (threadIdx.x == kConsumerThreads) produce(arguments, tile, shared_address(shared), ring, pages);
  } else {
    take_registers<240>();
    consume(tile, shared, ring, pages, warp, arguments.turns);
  }
}

}  // namespace

void attend_prefill_sm90(Launcher& launcher, BoxDescriber& describer, const AttentionCall& call, int cache_pages) {
  const std::size_t cache_rows = static_cast<std::size_t>(cache_pages) * call.shape.kv_heads * 2 * kPageTokens;
  const CUtensorMap cache = describer.describe_boxes(call.cache, cache_rows, call.shape.head_size, kPageTokens);
  with_heads(call.shape, [&]<typename T, typename HeadSize>(T, HeadSize) {
    launcher.launch(prefill_kernel<T, HeadSize::value>,
                    {dim3(call.plan.tile_count * call.shape.kv_heads), kConsumerThreads + kWarpgroupThreads,
                     Layout<HeadSize::value>::kBytes},
                    {cache, call, tune("TURNS", 1)});
  });
}

}  // namespace tailrace::cuda
