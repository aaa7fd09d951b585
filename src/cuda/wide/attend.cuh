// Flash attention over wide heads, for prompts and decoding alike. The heads that share keys are rows of one tile.
//
// The sums of 16 queries would not fit one warp's registers, so two warps take half of the dimensions each. Each keeps
// its half of the queries in registers and multiplies it by the keys. They exchange these scores, compute the same
// softmax, and each adds up its half of the values. A latent's keys are its values, so both products share one fetch.
//
// A `Path` has the instructions of one kind of GPU: see attend_sm80.cu and attend_sm90.cu.
#pragma once

#include <algorithm>

#include "cuda/attention/softmax.cuh"
#include "cuda/wide/pages.cuh"
#include "cuda/wide/tiles.cuh"

namespace tailrace::cuda {

inline constexpr int kHalfValues = kWideValues / 2;
inline constexpr int kHalfBytes = kHalfValues / 64 * kWideBoxBytes;
inline constexpr int kWideThreads = kWideQueries / 16 * 2 * kWarpLanes;

struct WideArguments {
  WideCall call;
  WideGrid grid;
  int stages;
};

/// A block's shared memory is a ring of stages, each with kKeys keys and any values, and then the exchanged scores.
template <bool kLatent, int kKeys>
struct WideStages {
  static constexpr int kBandBytes = kWideBandBytes<kLatent>;
  static constexpr int kKeyBytes = kKeys / kBandTokens * kBandBytes;
  static constexpr int kValuesOffset = kLatent ? 0 : kKeyBytes;
  static constexpr int kStageBytes = kValuesOffset + kKeyBytes;
  static constexpr int kWarpScoreBytes = 16 * kKeys * sizeof(float);
  static constexpr int kValueSteps = kHalfValues / 16;
  /// The MMAs of a warp's half of the keys. A latent's last two are of the dimensions that rotate.
  static constexpr int kSteps = kValueSteps + (kLatent ? 2 : 0);

  /// Where a step's 32 bytes start in a band, before the swizzle. The second half's are `half_offset` further on.
  static constexpr __device__ uint32_t step_offset(int step) {
    return step < kValueSteps ? step / 4 * kWideBoxBytes + step % 4 * 32 : 2 * kHalfBytes + (step - kValueSteps) * 32;
  }
  static constexpr __device__ uint32_t half_offset(int step) { return step < kValueSteps ? kHalfBytes : 64; }
};

/// One of a lane's two queries.
struct WideQuery {
  /// In the tile.
  int place;
  int row;
  int head;
  bool exists;
  int visible;

  __device__ WideQuery(const WideCall& call, const WideTile& tile, int index) : place(index) {
    const BatchSequence& sequence = call.batch.sequences[tile.sequence];
    const int own_row = (tile.first_query + index) / call.group();
    row = sequence.first_row + own_row;
    head = tile.kv_head * call.group() + (tile.first_query + index) % call.group();
    exists = own_row < sequence.rows;
    visible = min(sequence.length - sequence.rows + own_row + 1, sequence.length);
  }
};

template <typename T, int kSteps>
__device__ __forceinline__ void load_wide_queries(const WideCall& call, const WideQuery (&own)[2], int half,
                                                  uint4 (&queries)[kSteps]) {
#pragma unroll
  for (int chunk = 0; chunk < kSteps / 2; ++chunk) {
    const int first = 32 * chunk < kHalfValues ? half * kHalfValues + 32 * chunk : kWideValues + 32 * half;
    uint4 loaded[2] = {};
#pragma unroll
    for (int index = 0; index < 2; ++index) {
      const T* head = call.queries.head<T>(own[index].row, own[index].head);
      if (own[index].exists) loaded[index] = reinterpret_cast<const uint4*>(head + first)[lane_index() % 4];
    }
    queries[2 * chunk] = {loaded[0].x, loaded[1].x, loaded[0].y, loaded[1].y};
    queries[2 * chunk + 1] = {loaded[0].z, loaded[1].z, loaded[0].w, loaded[1].w};
  }
}

/// Adds the other half's scores to the warp's own. `slots` are those of the two warps.
template <int kKeys>
__device__ __forceinline__ void exchange_scores(Scores<kKeys>& scores, uint32_t slots, int pair, int half) {
  const auto slot = [&](int of, int tile) {
    return slots + ((of * kKeys / 8 + tile) * kWarpLanes + lane_index()) * 16;
  };
#pragma unroll
  for (int tile = 0; tile < kKeys / 8; ++tile) store_shared(slot(half, tile), bits_as<uint4>(scores[tile]));
  asm volatile("bar.sync %0, %1;" ::"r"(1 + pair), "n"(2 * kWarpLanes) : "memory");
#pragma unroll
  for (int tile = 0; tile < kKeys / 8; ++tile) {
    const float4 other = bits_as<float4>(load_shared(slot(1 - half, tile)));
    scores[tile][0] += other.x;
    scores[tile][1] += other.y;
    scores[tile][2] += other.z;
    scores[tile][3] += other.w;
  }
}

/// Four adjacent dimensions of one of the lane's queries, from an even tile and the next.
template <int kValues>
__device__ __forceinline__ float4 wide_quad(const RunningAttention<kValues>& running, int which, int tile) {
  return {running.output[tile][2 * which], running.output[tile][2 * which + 1], running.output[tile + 1][2 * which],
          running.output[tile + 1][2 * which + 1]};
}

/// `values` are the warp's.
template <typename T, int kValues>
__device__ __forceinline__ void store_normalized(const RunningAttention<kValues>& running, int which, float share,
                                                 T* values) {
#pragma unroll
  for (int tile = 0; tile < kValues / 8; tile += 4) {
    const uint2 low = pack_quad<T>(wide_quad(running, which, tile) * share);
    const uint2 high = pack_quad<T>(wide_quad(running, which, tile + 2) * share);
    reinterpret_cast<uint4*>(values + 8 * tile)[lane_index() % 4] = {low.x, low.y, high.x, high.y};
  }
}

/// To the output, or to the row `partial` of the partial results unless that is negative.
template <typename T>
__device__ __forceinline__ void store_wide_result(const WideCall& call, const RunningAttention<kHalfValues>& running,
                                                  int which, const WideQuery& query, int half, int partial) {
  const float total = running.total_weight(which);
  if (!query.exists) return;
  const int first = half * kHalfValues + lane_index() % 4 * kVectorValues;
  if (partial >= 0) {
    float* row = call.scratch.partial(partial + query.place);
#pragma unroll
    for (int tile = 0; tile < kHalfValues / 8; tile += 2) {
      *reinterpret_cast<float4*>(row + first + tile / 4 * 32 + tile % 4 * 2) = wide_quad(running, which, tile);
    }
    if (first == 0) *reinterpret_cast<float2*>(row + kWideValues) = {running.largest[which], total};
    return;
  }
  store_normalized<T>(running, which, output_scale(running.largest[which], total, nullptr),
                      call.output.head<T>(query.row, query.head) + half * kHalfValues);
}

/// Fetches a tile's keys and values in order, a stage at a time.
template <typename Path>
class WideFeed {
 public:
  __device__ __forceinline__ WideFeed(const WideCall& call, const WideTile& tile, int end_key)
      : call_(call),
        unit_(call.layer.key_unit(tile.kv_head)),
        first_block_(call.batch.sequences[tile.sequence].first_block),
        key_(tile.first_run * kWideRunKeys),
        end_key_(end_key) {
    keys_ = call.cache.first(unit_);
    values_ = Path::kValuesOffset == 0 ? keys_ : call.cache.first(unit_ + 1);
    look_up_page();
  }

  /// The first stages' only: new keys may not have been written yet, but those that were need not wait for memory.
  __device__ __forceinline__ void prefetch(int stages) const {
    for (WideFeed ahead = *this; stages > 0 && ahead.key_ < end_key_; --stages, ahead.advance()) {
      for (int byte = threadIdx.x * 128; byte < Path::kKeyBytes; byte += kWideThreads * 128) {
        prefetch_to_l2(keys_ + ahead.offset() + byte);
        if (Path::kValuesOffset > 0) prefetch_to_l2(values_ + ahead.offset() + byte);
      }
    }
  }

  __device__ __forceinline__ void fetch(Path& path) {
    if (key_ < end_key_) path.fetch(keys_ + offset(), values_ + offset());
    path.commit();
    advance();
  }

 private:
  __device__ __forceinline__ std::size_t offset() const {
    return page_ * call_.cache.page_stride() + key_ % kPageTokens / kBandTokens * Path::kBandBytes;
  }
  __device__ __forceinline__ void advance() {
    key_ += Path::kKeys;
    look_up_page();
  }
  /// A stage before it is needed.
  __device__ __forceinline__ void look_up_page() {
    if (key_ < end_key_) page_ = call_.batch.page(first_block_ + key_ / kPageTokens, call_.layer.paged.column);
  }

  const WideCall& call_;
  int unit_;
  int first_block_;
  int key_;
  int end_key_;
  int page_ = 0;
  const std::byte* keys_;
  const std::byte* values_;
};

template <typename Path>
__device__ __forceinline__ void attend_wide_tile(const WideArguments& arguments, const WideTile& tile, Path& path,
                                                 uint32_t exchange, bool is_first) {
  using T = typename Path::T;
  constexpr int kKeys = Path::kKeys;
  const WideCall& call = arguments.call;
  const int pair = path.pair;
  const int half = path.half;
  const int end_key = min(tile.end_run * kWideRunKeys, WideQuery(call, tile, kWideQueries - 1).visible);
  const auto query_at = [&](int which) { return WideQuery(call, tile, 16 * pair + 8 * which + lane_index() / 4); };
  const WideQuery own[2] = {query_at(0), query_at(1)};
  const bool has_queries = __any_sync(kAllLanes, own[0].exists);
  WideFeed<Path> feed(call, tile, end_key);
  if (is_first && arguments.grid.decodes) feed.prefetch(arguments.stages);
  wait_for_inputs();

  __syncthreads();
  for (int stage = 1; stage < arguments.stages; ++stage) feed.fetch(path);
  uint4 queries[Path::kSteps];
  load_wide_queries<T>(call, own, half, queries);
  for (const WideQuery& query : own) {
    if (arguments.grid.most_parts == 1 || tile.part > 0 || !query.exists) continue;
    call.scratch.splits[query.row * call.layer.query_heads + query.head] = {
        tile.split.first + query.place, tile.split.rest + query.place, tile.split.parts};
  }

  RunningAttention<kHalfValues> running;
  const int visible[2] = {own[0].visible, own[1].visible};
  const int seen_by_all = __shfl_sync(kAllLanes, visible[0], 0);
  for (int key = tile.first_run * kWideRunKeys; key < end_key; key += kKeys) {
    const uint32_t stage = path.take();
    // The barrier frees both the stage before this one and the exchanged scores.
    const auto refill = [&] {
      __syncthreads();
      feed.fetch(path);
    };
    Scores<Path::kKeys> scores;  // With the local kKeys, the compiler of CUDA 12.8 fails an assertion.
    if constexpr (Path::kIsAsynchronous) {
      path.multiply_keys(scores, queries, stage, refill);
    } else {
      refill();
      if (!has_queries) continue;
      path.multiply_keys(scores, queries, stage);
    }
    exchange_scores<kKeys>(scores, exchange + 2 * pair * Path::kWarpScoreBytes, pair, half);
    if (key + kKeys > seen_by_all) mask_scores<kKeys>(scores, {visible[0] - key, visible[1] - key});
    running.template weigh<kKeys>(scores, call.layer.paged.score_scale * kLog2E);
    if (__any_sync(kAllLanes, running.shrink[0] != 1 || running.shrink[1] != 1)) running.rescale_output();
    path.add_values(running.output, scores, stage + Path::kValuesOffset);
  }

  const int partial = tile.split.parts == 1 ? -1 : tile.split.row_of(tile.part);
#pragma unroll
  for (int which = 0; which < 2; ++which) store_wide_result<T>(call, running, which, query_at(which), half, partial);
}

template <typename Path>
__global__ void __launch_bounds__(kWideThreads, 1) wide_kernel(const __grid_constant__ WideArguments arguments) {
  extern __shared__ __align__(1024) std::byte shared[];
  let_next_kernel_start();
  const uint32_t exchange = shared_address(shared) + arguments.stages * Path::kStageBytes;
  Path path(shared_address(shared), arguments.stages, exchange + kWideThreads / kWarpLanes * Path::kWarpScoreBytes);
  WideTiles tiles(arguments.call, arguments.grid);
  WideTile tile;
  for (bool is_first = true; tiles.next(tile); is_first = false) {
    attend_wide_tile(arguments, tile, path, exchange, is_first);
  }
}

template <template <typename, bool> typename Path>
void launch_wide_kernel(Launcher& launcher, const WideCall& call, const WideGrid& grid) {
  const auto launch = [&]<typename Own>(Own* /*path*/) {
    const int other_bytes = kWideThreads / kWarpLanes * Own::kWarpScoreBytes + Own::kOwnBytes;
    const int stages =
        std::min(Own::kMostStages, (launcher.limits().block_shared_bytes - other_bytes) / Own::kStageBytes);
    launcher.launch(wide_kernel<Own>, {dim3(grid.blocks), kWideThreads, stages * Own::kStageBytes + other_bytes},
                    {call, grid, stages});
  };
  with_type(call.type, [&]<typename T>(T) {
    if (call.layer.latent_dim > 0) return launch(static_cast<Path<T, true>*>(nullptr));
    launch(static_cast<Path<T, false>*>(nullptr));
  });
}

}  // namespace tailrace::cuda
