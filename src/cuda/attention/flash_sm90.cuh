// Flash attention by wgmma, in runs of two pages. One producer thread issues the TMA loads, and each of two
// warpgroups takes 64 queries. A warpgroup weighs one run of keys while the tensor cores add the last run's values, and
// the two ping-pong, as in FlashAttention-3, so that one's softmax overlaps the other's wgmma.
//
// Heads of 256 fill the registers with their output, so their runs are one page and their queries stay in shared
// memory.
#pragma once

#include "cuda/attention/query_tiles.cuh"
#include "cuda/attention/staging.cuh"
#include "cuda/wgmma.cuh"

namespace tailrace::cuda::hopper_attention {

inline constexpr int kConsumerWarps = kTileQueries / 16;
inline constexpr int kConsumerThreads = kConsumerWarps * kWarpLanes;
/// A last run of up to this many keys gets a narrower wgmma. An image's class token leaves a run of one.
inline constexpr int kTailKeys = 16;

template <typename Call>
struct Arguments {
  CUtensorMap keys_and_values;
  Call call;
  int tiles;
};

template <int kHeadDim>
struct Layout {
  static constexpr bool kIsWide = kHeadDim > 128;
  static constexpr int kRunPages = kIsWide ? 1 : 2;
  static constexpr int kRunKeys = kRunPages * kPageTokens;
  /// Keys and values alternate in one ring.
  static constexpr int kStages = kIsWide ? 5 : 6;
  /// The boxes of all a run's keys, for kBoxColumns of their dimensions.
  static constexpr int kColumnBytes = kRunKeys * kBoxRowBytes;
  static constexpr int kStageBytes = kRunKeys * kStagedRowBytes<kHeadDim>;
  static constexpr int kQueriesOffset = kStages * kStageBytes;
  static constexpr int kBarriersOffset = kQueriesOffset + kTileQueries * kStagedRowBytes<kHeadDim>;
  static constexpr int kBytes = kBarriersOffset + StageRing::kBarrierBytes;
};

template <typename Tile>
__device__ void produce(const CUtensorMap& map, const Tile& tile, uint32_t stages, StageRing& ring) {
  const int pages = ceil_div(tile.visible_keys(kTileQueries - 1), kPageTokens);
  constexpr int kRunPages = Layout<Tile::kHeadDim>::kRunPages;
  constexpr int kStageBytes = Layout<Tile::kHeadDim>::kStageBytes;
  constexpr int kColumnBytes = Layout<Tile::kHeadDim>::kColumnBytes;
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
        for (int column = 0; column < ceil_div(Tile::kHeadDim, kBoxColumns); ++column, box.column += kBoxColumns) {
          copy_box(stages + ring.stage() * kStageBytes + column * kColumnBytes + page * kPageTokens * kBoxRowBytes, map,
                   box, ring.full_barrier());
        }
      }
    }
  }
}

/// A warp's 16 queries on their way through the keys, a run at a time. Its warpgroup starts each wgmma together.
template <typename Tile>
class Consumer {
 public:
  /// The queries are staged.
  __device__ __forceinline__ Consumer(const Tile& tile, uint32_t stages, StageRing& ring, int warp, uint32_t queries)
      : tile_(tile), stages_(stages), ring_(ring) {
    if constexpr (kIsWide) {
      put_in_boxes(queries, warp);
      boxed_queries_ = queries - warp % kWarpgroupWarps * 2 * kBandBytes;
    } else {
#pragma unroll
      for (int step = 0; step < kHeadDim / 16; ++step) queries_[step] = load_queries<kHeadDim>(queries, step);
    }
    seen_by_all_ = tile.visible_keys(16 * warp);
    visible_[0] = tile.visible_keys(16 * warp + lane_index() / 4);
    visible_[1] = tile.visible_keys(16 * warp + lane_index() / 4 + 8);
  }

  __device__ __forceinline__ void weigh_first_run() {
    const int key_stage = take_stage();
    start_scores(scores_, key_stage);
    wait_for_wgmma<0>();
    ring_.release(key_stage);
    weigh(scores_, 0);
    pack_weights();
    value_stage_ = take_stage();
  }

  /// Weighs a run while the tensor cores add the values of the one before. `turns` counts only if `paired`.
  __device__ __forceinline__ void weigh_next_run(int first_key, const Turns& turns, bool paired) {
    const int key_stage = take_stage();
    if (paired) turns.take();
    start_scores(scores_, key_stage);
    start_values(value_stage_);
    if (paired) turns.pass();
    wait_for_wgmma<1>();
    ring_.release(key_stage);
    weigh(scores_, first_key);
    pin(scores_);
    // Waiting here also keeps the assembler from moving the wait for the values ahead of the softmax.
    const int next_value_stage = take_stage();
    wait_for_values();
    ring_.release(value_stage_);
    value_stage_ = next_value_stage;
    running_.rescale_output();
    pack_weights();
  }

  __device__ __forceinline__ void add_last_values() {
    start_values(value_stage_);
    wait_for_values();
    ring_.release(value_stage_);
  }

  __device__ __forceinline__ void add_tail(int first_key) {
    Scores<kTailKeys> tail;
    const int key_stage = take_stage();
    start_scores(tail, key_stage);
    wait_for_wgmma<0>();
    ring_.release(key_stage);
    weigh(tail, first_key);
    running_.rescale_output();
    weights_[0] = weights_operand<T, kTailKeys>(tail, 0);
    value_stage_ = take_stage();
    start_values(value_stage_, kTailKeys);
    wait_for_wgmma<0>();
    pin(running_.output);
    ring_.release(value_stage_);
  }

  __device__ __forceinline__ const RunningAttention<Tile::kHeadDim>& result() const { return running_; }

 private:
  using T = typename Tile::T;
  static constexpr int kHeadDim = Tile::kHeadDim;
  static constexpr bool kIsWide = Layout<kHeadDim>::kIsWide;
  static constexpr int kRunKeys = Layout<kHeadDim>::kRunKeys;
  static constexpr int kStageBytes = Layout<kHeadDim>::kStageBytes;
  static constexpr int kColumnBytes = Layout<kHeadDim>::kColumnBytes;
  /// Of eight queries.
  static constexpr int kBandBytes = 8 * kStagedRowBytes<kHeadDim>;

  /// Lays the warp's staged queries out for wgmma: each band becomes a row of boxes.
  static __device__ __forceinline__ void put_in_boxes(uint32_t queries, int warp) {
    const int lane = lane_index();
    uint4 rows[16];
#pragma unroll
    for (int row = 0; row < 16; ++row) rows[row] = load_shared(queries + swizzled_offset<2 * kHeadDim>(row, lane));
    __syncwarp();
#pragma unroll
    for (int row = 0; row < 16; ++row) {
      store_shared(queries + row / 8 * kBandBytes + swizzled_offset<kBoxRowBytes>(lane / 8 * 8 + row % 8, lane % 8),
                   rows[row]);
    }
    asm volatile("fence.proxy.async.shared::cta; bar.sync %0, %1;" ::"r"(3 + warp / kWarpgroupWarps),
                 "n"(kWarpgroupThreads)
                 : "memory");
  }

  __device__ __forceinline__ int take_stage() {
    ring_.wait_until_full();
    const int stage = ring_.stage();
    ring_.advance();
    return stage;
  }

  template <int kTiles>
  __device__ __forceinline__ void start_scores(float (&scores)[kTiles][4], int stage) {
    const uint64_t keys = describe_operand(stages_ + stage * kStageBytes);
    if constexpr (kIsWide) memset(scores, 0, sizeof(scores));
    pin(scores);
    begin_wgmma();
#pragma unroll
    for (int step = 0; step < kHeadDim / 16; ++step) {
      const int box = 16 * step / kBoxColumns;
      const int in_box = 16 * step % kBoxColumns * 2;
      const uint64_t own_keys = keys + (box * kColumnBytes + in_box) / 16;
      if constexpr (kIsWide) {
        multiply_add_shared_async<T, false, 8 * kTiles>(
            scores, describe_operand(boxed_queries_, 16, kBandBytes) + (box * 8 * kBoxRowBytes + in_box) / 16,
            own_keys);
      } else if (step == 0) {
        multiply_add_async<T, false>(scores, queries_[step], own_keys);
      } else {
        multiply_add_async<T>(scores, queries_[step], own_keys);
      }
    }
    commit_wgmma();
  }

  __device__ __forceinline__ void start_values(int stage, int keys = kRunKeys) {
    const uint64_t values = describe_operand(stages_ + stage * kStageBytes, kColumnBytes);
    constexpr int kParts = kIsWide ? 2 : 1;
    auto& parts = reinterpret_cast<float(&)[kParts][kHeadDim / kParts / 8][4]>(running_.output);
    pin(running_.output);
    pin(weights_);
    begin_wgmma();
#pragma unroll
    for (int step = 0; step < keys / 16; ++step) {
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        multiply_add_async<T, true, true>(parts[part], weights_[step],
                                          values + (2 * part * kColumnBytes + 16 * step * kBoxRowBytes) / 16);
      }
    }
    commit_wgmma();
  }

  __device__ __forceinline__ void wait_for_values() {
    wait_for_wgmma<0>();
    pin(running_.output);
    pin(weights_);
  }

  template <int kTiles>
  __device__ __forceinline__ void weigh(float (&scores)[kTiles][4], int first_key) {
    constexpr int kKeys = 8 * kTiles;
    pin(scores);
    if (first_key + kKeys > seen_by_all_)
      mask_scores<kKeys>(scores, {visible_[0] - first_key, visible_[1] - first_key});
    if (const int passed = first_key + tile_.window(); tile_.window() != 0 && passed < seen_by_all_ + 16) {
      const int query = threadIdx.x / kWarpLanes * 16 + lane_index() / 4;
      mask_early_scores<kKeys>(scores, {tile_.keys_up_to(query) - passed, tile_.keys_up_to(query + 8) - passed});
    }
    running_.template weigh<kKeys>(scores, tile_.score_scale());
  }

  __device__ __forceinline__ void pack_weights() {
#pragma unroll
    for (int step = 0; step < kRunKeys / 16; ++step) weights_[step] = weights_operand<T, kRunKeys>(scores_, step);
  }

  const Tile& tile_;
  uint32_t stages_;
  StageRing& ring_;
  int seen_by_all_;
  int visible_[2];
  /// Holds the values that `weights_` are for.
  int value_stage_;
  /// The warpgroup's, if the heads are wide.
  uint32_t boxed_queries_;
  uint4 queries_[kIsWide ? 1 : kHeadDim / 16];
  RunningAttention<kHeadDim> running_;
  Scores<kRunKeys> scores_;
  uint4 weights_[kRunKeys / 16];
};

/// Takes the staged queries through all their keys. Unless `paired`, the second warpgroup has none.
template <typename Tile, typename NearEnd>
__device__ __forceinline__ void attend(const Tile& tile, const QueryStaging<Tile>& staging, uint32_t stages,
                                       StageRing& ring, int warp, const Turns& turns, bool paired, NearEnd near_end) {
  Consumer<Tile> consumer(tile, stages, ring, warp, staging.address());
  consumer.weigh_first_run();
  const int key_count = tile.visible_keys(kTileQueries - 1);
  constexpr int kRunKeys = Layout<Tile::kHeadDim>::kRunKeys;
  int first_key = kRunKeys;
  for (; first_key + kTailKeys < key_count; first_key += kRunKeys) consumer.weigh_next_run(first_key, turns, paired);
  near_end();
  consumer.add_last_values();
  if (first_key < key_count) consumer.add_tail(first_key);
  staging.store(consumer.result());
}

}  // namespace tailrace::cuda::hopper_attention
