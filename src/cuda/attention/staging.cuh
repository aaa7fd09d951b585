// A warp's 16 queries, from `first` on in their tile, on their way in and out through shared memory.
#pragma once

#include <utility>

#include "cuda/attention/softmax.cuh"

namespace tailrace::cuda {

template <typename Tile>
class QueryStaging {
 public:
  static constexpr int kRowBytes = kStagedRowBytes<Tile::kHeadDim>;
  static constexpr int kBytes = 16 * kRowBytes;
  /// A lane's share of the queries.
  using Vectors = uint4[16 * Tile::kHeadDim / kVectorValues / kWarpLanes];

  /// `queries` has room for the whole tile's.
  __device__ QueryStaging(const Tile& tile, std::byte* queries, int first)
      : tile_(tile), memory_(queries + first * kRowBytes), first_(first) {}

  __device__ uint32_t address() const { return shared_address(memory_); }

  __device__ __forceinline__ void load() const {
    if constexpr (kIsShared) {
      if (!tile_.has_simple_queries()) return prepare();
    }
    Vectors values;
    fetch(tile_, first_, values);
    stage(values);
  }

  static __device__ __forceinline__ void fetch(const Tile& tile, int first, Vectors& values) {
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) values[turn] = tile.load_query(first + row_in(turn), vector_in(turn));
  }

  __device__ __forceinline__ void stage(const Vectors& values) const {
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      store_shared(address() + swizzled_offset<kRowBytes>(row_in(turn), vector_in(turn)), values[turn]);
    }
    __syncwarp();
  }

  __device__ __forceinline__ void store(const RunningAttention<Tile::kHeadDim>& running) const {
    if constexpr (kIsShared) {
      store_partials(running);
    } else {
      store_outputs(running);
    }
  }

 private:
  static constexpr bool kIsShared = std::is_same_v<decltype(std::declval<Tile>().output(0)), float*>;

  /// For queries that nothing has prepared, since they decode.
  __device__ __forceinline__ void prepare() const {
#pragma unroll 1
    for (int turn = 0; turn < kTurns; ++turn) {
      store_shared(address() + swizzled_offset<kRowBytes>(row_in(turn), vector_in(turn)),
                   tile_.prepare_query(first_ + row_in(turn), vector_in(turn)));
    }
    __syncwarp();
  }

  __device__ __forceinline__ void store_partials(const RunningAttention<Tile::kHeadDim>& running) const {
    const int lane = lane_index();
#pragma unroll
    for (int query = 0; query < 2; ++query) {
      const float weight = running.total_weight(query);
      auto* pairs = reinterpret_cast<float2*>(tile_.output(first_ + lane / 4 + 8 * query));
      if (pairs == nullptr) continue;
#pragma unroll
      for (int vector = 0; vector < kVectors; ++vector) {
        pairs[4 * vector + lane % 4] = {running.output[vector][2 * query], running.output[vector][2 * query + 1]};
      }
      if (lane % 4 == 0) pairs[Tile::kHeadDim / 2] = {running.largest[query], weight};
    }
  }

  /// The results pass through the same memory, so that whole lines are written.
  __device__ __forceinline__ void store_outputs(const RunningAttention<Tile::kHeadDim>& running) const {
    const int lane = lane_index();
    __syncwarp();
#pragma unroll
    for (int query = 0; query < 2; ++query) {
      const float scale =
          output_scale(running.largest[query], running.total_weight(query), tile_.sink(first_ + lane / 4 + 8 * query));
#pragma unroll
      for (int vector = 0; vector < kVectors; ++vector) {
        const float(&sums)[4] = running.output[vector];
        std::byte* to = memory_ + swizzled_offset<kRowBytes>(lane / 4 + 8 * query, vector);
        reinterpret_cast<uint32_t*>(to)[lane % 4] =
            pack_pair<typename Tile::T>(sums[2 * query] * scale, sums[2 * query + 1] * scale);
      }
    }
    __syncwarp();
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      if (auto* output = reinterpret_cast<uint4*>(tile_.output(first_ + row_in(turn)))) {
        output[vector_in(turn)] =
            *reinterpret_cast<const uint4*>(memory_ + swizzled_offset<kRowBytes>(row_in(turn), vector_in(turn)));
      }
    }
  }

  static constexpr int kVectors = Tile::kHeadDim / kVectorValues;
  static constexpr int kTurns = 16 * kVectors / kWarpLanes;

  static __device__ int row_in(int turn) { return (turn * kWarpLanes + lane_index()) / kVectors; }
  static __device__ int vector_in(int turn) { return (turn * kWarpLanes % kVectors + lane_index()) % kVectors; }

  const Tile& tile_;
  std::byte* memory_;
  int first_;
};

}  // namespace tailrace::cuda
