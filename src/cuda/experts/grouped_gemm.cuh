// What the grouped GEMMs share. A tile is some panels of one expert by some of its pairs, and since the counts of
// pairs are only on the GPU, each warp finds its tiles from them.
#pragma once

#include <algorithm>

#include "cuda/experts/formats.cuh"
#include "cuda/experts/routing.cuh"

namespace tailrace::cuda {

/// Inputs lie in shared memory as boxes, even where TMA does not load them.
inline constexpr int kBoxRowVectors = kBoxColumns / kVectorValues;

struct GroupArguments {
  GroupedGemm gemm;
  Rows members;
  Rows counts;
  int tile_rows;
  /// One a warp.
  int tile_panels;
  int stages;

  __host__ __device__ int column_tiles() const { return ceil_div(gemm.bank.first.panels(), tile_panels); }
  __host__ __device__ int box_bytes() const { return tile_rows * kBoxRowBytes; }

  /// Where a vector of a row lies in a stage's input.
  __device__ int input_offset(int row, int vector) const {
    return vector / kBoxRowVectors * box_bytes() + swizzled_offset<kBoxRowBytes>(row, vector % kBoxRowVectors);
  }
};

inline GroupArguments group_arguments(const Mixture& mixture, const GroupedGemm& gemm, int rows, int panels) {
  return {gemm, mixture.scratch.members, mixture.scratch.counts, rows, panels, 0};
}

/// However the rows are routed, there are no more.
inline int most_tiles(const Mixture& mixture, const GroupArguments& arguments) {
  return std::min(mixture.pairs(), mixture.held + mixture.pairs() / arguments.tile_rows) * arguments.column_tiles();
}

struct GroupTile {
  const int* pairs;
  int rows;
  int expert;
  int first_panel;
};

/// For a whole warp, whose lanes hold the counts of 32 experts at a time.
class TileFinder {
 public:
  /// Indices must rise from call to call. False once past the last tile.
  __device__ __forceinline__ bool find(const GroupArguments& arguments, int index, GroupTile& tile) {
    const int lane = lane_index();
    const int row_tile = index / arguments.column_tiles();
    for (int passed; row_tile >= (passed = __shfl_sync(kAllLanes, tiles_through_, kWarpLanes - 1));) {
      first_expert_ += kWarpLanes;
      if (first_expert_ >= arguments.counts.width) return false;
      const int expert = first_expert_ + lane;
      count_ = expert < arguments.counts.width ? *element_at<int>(arguments.counts, 0, expert) : 0;
      tiles_through_ = ceil_div(count_, arguments.tile_rows);
#pragma unroll
      for (int distance = 1; distance < kWarpLanes; distance *= 2) {
        const int earlier = __shfl_up_sync(kAllLanes, tiles_through_, distance);
        if (lane >= distance) tiles_through_ += earlier;
      }
      tiles_through_ += passed;
    }
    const int holder = __ffs(__ballot_sync(kAllLanes, row_tile < tiles_through_)) - 1;
    const int count = __shfl_sync(kAllLanes, count_, holder);
    const int tiles_before = __shfl_sync(kAllLanes, tiles_through_, holder) - ceil_div(count, arguments.tile_rows);
    const int first = (row_tile - tiles_before) * arguments.tile_rows;
    tile = {element_at<int>(arguments.members, first_expert_ + holder, first), min(count - first, arguments.tile_rows),
            first_expert_ + holder, index % arguments.column_tiles() * arguments.tile_panels};
    return true;
  }

 private:
  int first_expert_ = -kWarpLanes;
  int count_ = 0;
  /// The tiles of rows up to and with the lane's expert.
  int tiles_through_ = 0;
};

/// Where a warp's sums go. Constructing it early hides the latency of loading the pairs.
template <int kRows>
class PairStore {
 public:
  __device__ explicit PairStore(const GroupTile& tile) : rows_(tile.rows), expert_(tile.expert) {
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const int row = turn * kWarpLanes + lane_index();
      pairs_[turn] = row < tile.rows ? tile.pairs[row] : -1;
    }
  }

  /// Gated if the matrix is.
  template <typename T>
  __device__ __forceinline__ void store(const GroupedGemm& gemm, int panel, const PanelSums<kRows>& sums) const {
    const int output = panel * kPanelOutputs + lane_index() / 4 * 4;
    const float4 bias = bias_quad(gemm.bank, expert_, output);
    const auto for_each = [&](int column, auto put) {
      T* start = element_at<T>(gemm.output, 0, column);
#pragma unroll
      for (int index = 0; index < kRows / 4; ++index) {
        if (index % 4 == 0 && 4 * index >= rows_) break;
        const int pair = __shfl_sync(kAllLanes, pairs_[index / 8], lane_row(index % 8));
        put(start + static_cast<int64_t>(pair) * gemm.output.width, lane_quad<kRows>(sums, index) + bias,
            pair >= 0 && column < gemm.output.width);
      }
    };
    if (gemm.bank.first.gated) {
      for_each(output / 2, [&](T* place, float4 quad, bool exists) {
        const float2 gated = gate(gemm.bank.curve, quad);
        const uint32_t values = pack_pair<T>(gated.x, gated.y);
        if (exists) *reinterpret_cast<uint32_t*>(place) = values;
      });
    } else {
      for_each(output, [](T* place, float4 quad, bool exists) {
        if (exists) *reinterpret_cast<uint2*>(place) = pack_quad<T>(quad);
      });
    }
  }

 private:
  static constexpr int kTurns = kRows / kWarpLanes;

  int rows_;
  int expert_;
  int pairs_[kTurns];
};

}  // namespace tailrace::cuda
