// A warp's 16 queries, from `first` on in their tile, on their way in and out through shared memory.
#pragma once

#include "cuda/attention/softmax.cuh"

namespace tailrace::cuda {

template <typename Tile>
class QueryStaging {
 public:
  static constexpr int kRowBytes = kStagedRowBytes<Tile::kHeadDim>;
  static constexpr int kBytes = 16 * kRowBytes;

  /// `queries` has room for the whole tile's.
  __device__ QueryStaging(const Tile& tile, std::byte* queries, int first)
      : tile_(tile), memory_(queries + first * kRowBytes), first_(first) {}

  __device__ uint32_t address() const { return shared_address(memory_); }

  __device__ __forceinline__ void load() const {
    uint4 values[kTurns];
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) values[turn] = tile_.load_query(first_ + row_in(turn), vector_in(turn));
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      store_shared(address() + swizzled_offset<kRowBytes>(row_in(turn), vector_in(turn)), values[turn]);
    }
    __syncwarp();
  }

  /// The results pass through the same memory, so that whole lines are written.
  __device__ __forceinline__ void store(const RunningAttention<Tile::kHeadDim>& running) const {
    const int lane = lane_index();
    __syncwarp();
#pragma unroll
    for (int query = 0; query < 2; ++query) {
      const float weight = running.total_weight(query);
      const float scale = weight == 0 ? 0 : 1 / weight;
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

 private:
  static constexpr int kVectors = Tile::kHeadDim / kVectorValues;
  static constexpr int kTurns = 16 * kVectors / kWarpLanes;

  static __device__ int row_in(int turn) { return (turn * kWarpLanes + lane_index()) / kVectors; }
  static __device__ int vector_in(int turn) { return (turn * kWarpLanes % kVectors + lane_index()) % kVectors; }

  const Tile& tile_;
  std::byte* memory_;
  int first_;
};

}  // namespace tailrace::cuda
