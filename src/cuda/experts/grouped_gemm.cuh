// What the grouped GEMMs share. A tile is some panels of one expert by some of its pairs, and since the counts of
// pairs are only on the GPU, each warp finds its tiles from them.
#pragma once

#include "cuda/experts/formats.cuh"
#include "cuda/experts/routing.cuh"

namespace tailrace::cuda {

/// Inputs lie in shared memory as boxes, even where TMA does not load them.
inline constexpr int kBoxRowVectors = kBoxColumns / kVectorValues;

struct TileGrid {
  Rows members;
  Rows counts;
  int tile_rows;
  /// One a warp.
  int tile_panels;
  int column_tiles;
};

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
  __device__ __forceinline__ bool find(const TileGrid& grid, int index, GroupTile& tile) {
    const int lane = lane_index();
    const int row_tile = index / grid.column_tiles;
    for (int passed; row_tile >= (passed = __shfl_sync(kAllLanes, tiles_through_, kWarpLanes - 1));) {
      first_expert_ += kWarpLanes;
      if (first_expert_ >= grid.counts.width) return false;
      const int expert = first_expert_ + lane;
      count_ = expert < grid.counts.width ? *element_at<int>(grid.counts, 0, expert) : 0;
      tiles_through_ = ceil_div(count_, grid.tile_rows);
#pragma unroll
      for (int distance = 1; distance < kWarpLanes; distance *= 2) {
        const int earlier = __shfl_up_sync(kAllLanes, tiles_through_, distance);
        if (lane >= distance) tiles_through_ += earlier;
      }
      tiles_through_ += passed;
    }
    const int holder = __ffs(__ballot_sync(kAllLanes, row_tile < tiles_through_)) - 1;
    const int count = __shfl_sync(kAllLanes, count_, holder);
    const int tiles_before = __shfl_sync(kAllLanes, tiles_through_, holder) - ceil_div(count, grid.tile_rows);
    const int first = (row_tile - tiles_before) * grid.tile_rows;
    tile = {element_at<int>(grid.members, first_expert_ + holder, first), min(count - first, grid.tile_rows),
            first_expert_ + holder, index % grid.column_tiles * grid.tile_panels};
    return true;
  }

  /// All the tiles of rows, once `find` has failed.
  __device__ int row_tiles() const { return __shfl_sync(kAllLanes, tiles_through_, kWarpLanes - 1); }

 private:
  int first_expert_ = -kWarpLanes;
  int count_ = 0;
  /// The tiles of rows up to and with the lane's expert.
  int tiles_through_ = 0;
};

/// Stores a warp's sums, gated if the matrix is. The tile's pairs are in shared memory, with -1 for the rest of kRows.
template <typename T, typename Weights, int kRows>
__device__ __forceinline__ void store_pairs(const GroupedGemm& gemm, const GroupTile& tile, int warp,
                                            const PanelSums<kRows>& sums) {
  const int output = (tile.first_panel + warp) * kPanelOutputs + lane_index() / 4 * 4;
  if (output >= gemm.bank.first.outputs) return;
  const float4 bias = bias_quad(gemm.bank, tile.expert, output);
  const OutputScales<Weights> scales(gemm.bank.first, tile.first_panel + warp, tile.expert * gemm.bank.stride);
  const int width = gemm.output.width;
  const auto for_each = [&](int column, auto put) {
    T* start = element_at<T>(gemm.output, 0, column);
#pragma unroll
    for (int first = 0; first < kRows / 4; first += 4) {
      if (4 * first >= tile.rows) break;
      const int2 low = *reinterpret_cast<const int2*>(tile.pairs + lane_row(first));
      const int2 high = *reinterpret_cast<const int2*>(tile.pairs + lane_row(first + 2));
      const int pairs[4] = {low.x, low.y, high.x, high.y};
#pragma unroll
      for (int index = 0; index < 4; ++index) {
        put(start + static_cast<int64_t>(pairs[index]) * width, scales.of(lane_quad<kRows>(sums, first + index)) + bias,
            pairs[index] >= 0);
      }
    }
  };
  if (gemm.bank.first.gated) {
    const GateCurve curve = gemm.bank.curve;
    for_each(output / 2, [&](T* place, float4 quad, bool exists) {
      const float2 gated = gate(curve, quad);
      store_if(exists, place, pack_pair<T>(gated.x, gated.y));
    });
  } else {
    for_each(output, [](T* place, float4 quad, bool exists) { store_if(exists, place, pack_quad<T>(quad)); });
  }
}

}  // namespace tailrace::cuda
