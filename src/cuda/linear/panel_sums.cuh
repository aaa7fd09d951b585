// The sums of the kernels in which weights are the A operand, so that a lane's outputs are one quad.
#pragma once

#include "cuda/linear/epilogue.cuh"

namespace tailrace::cuda {

/// A warp's sums for one panel: [half of the lane's quad][tile of 8 rows], each as `multiply_add` lays it out.
template <int kRows>
using PanelSums = float[2][kRows / 8][4];

/// The lane's four outputs for its row number `index`, which is row `lane_row(index)` of the tile.
template <int kRows>
__device__ __forceinline__ float4 lane_quad(const PanelSums<kRows>& sums, int index) {
  const int tile = index / 2;
  const int odd = index % 2;
  return {sums[0][tile][odd], sums[0][tile][2 + odd], sums[1][tile][odd], sums[1][tile][2 + odd]};
}

__device__ __forceinline__ int lane_row(int index) { return index / 2 * 8 + lane_index() % 4 * 2 + index % 2; }

/// Accumulates 16 inputs by mma.sync. They start at `vector` of swizzled rows in shared memory.
template <typename T, int kRows, int kRowBytes>
__device__ __forceinline__ void mma_accumulate(PanelSums<kRows>& sums, const uint4 (&weights)[2][2], int half_step,
                                               uint32_t rows, int vector) {
  const int lane = lane_index();
  const uint32_t input = rows + swizzled_offset<kRowBytes>(lane / 16 * 8 + lane % 8, vector + lane / 8 % 2);
#pragma unroll
  for (int row_tile = 0; row_tile < kRows / 8; row_tile += 2) {
    const uint4 values = load_matrices(input + row_tile * 8 * kRowBytes);
#pragma unroll
    for (int part = 0; part < 2; ++part) {
      multiply_add<T>(sums[part][row_tile], weights[part][half_step], values.x, values.y);
      multiply_add<T>(sums[part][row_tile + 1], weights[part][half_step], values.z, values.w);
    }
  }
}

/// Asks L2 for what `store_panel` will add to, if anything.
__device__ __forceinline__ void prefetch_panel(const Epilogue& to, int first_row, int rows, int panel) {
  if (!to.accumulate || !has_output(to, panel * kPanelOutputs)) return;
#pragma unroll 1
  for (int row = first_row + lane_index(); row < first_row + rows; row += kWarpLanes) {
    prefetch_to_l2(element_at<float>(to.rows, row, panel * kPanelOutputs));
  }
}

/// Copies the quads of turn number `turn`. Registers cannot be indexed, so each turn has a branch.
template <int kRows, int kCount, int kFirstTurn = 0, int kTurns = ceil_div(kRows / 4, kCount)>
__device__ __forceinline__ void take_quads(const PanelSums<kRows>& sums, int turn, float4 (&quads)[kCount]) {
  if constexpr (kTurns > 1) {
    if (turn < kFirstTurn + kTurns / 2) return take_quads<kRows, kCount, kFirstTurn, kTurns / 2>(sums, turn, quads);
    take_quads<kRows, kCount, kFirstTurn + kTurns / 2, kTurns - kTurns / 2>(sums, turn, quads);
  } else {
#pragma unroll
    for (int index = 0; index < kCount; ++index) {
      quads[index] = lane_quad<kRows>(sums, min(kFirstTurn * kCount + index, kRows / 4 - 1));
    }
    asm volatile("");  // Or the branches become selects, which cost as much as copying every turn's.
  }
}

/// Stores the first `rows` rows of a panel, through an epilogue with whole quads that, unless kDense, `suits_tiles`.
template <typename T, int kRows, bool kDense = false, bool kMayAddInL2 = true>
__device__ __forceinline__ void store_panel(const Epilogue& to, int first_row, int rows, int panel,
                                            const PanelSums<kRows>& sums) {
  // Tiles of 48 and 64 rows have few registers to spare.
  constexpr int kTurnRows = kRows == 16 || kRows == 48 || kRows == 64 ? 16 : 32;
  const int output = panel * kPanelOutputs + lane_index() / 4 * 4;
  if (!has_output(to, output)) return;
    // The loop stays rolled, which keeps the code small.
#pragma unroll 1
  for (int done = 0; done < rows; done += kTurnRows) {
    float4 quads[kTurnRows / 4];
    take_quads<kRows>(sums, done / kTurnRows, quads);
    store_quads<T, kDense, kMayAddInL2>(to, quads, [&](int index) {
      return QuadPlace{first_row + done + lane_row(index), output, done + lane_row(index) < rows};
    });
  }
}

}  // namespace tailrace::cuda
