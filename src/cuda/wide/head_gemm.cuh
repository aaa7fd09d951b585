// A GEMM in which each head has a small matrix of its own. A warp keeps the weights of 16 outputs in registers, where
// they arrive while the kernel before still runs, and the rows pass through shared memory.
#pragma once

#include "cuda/wide/pages.cuh"

namespace tailrace::cuda {

struct HeadGemm {
  static constexpr int kTileRows = 16;
  static constexpr int kWarpOutputs = 16;
  static constexpr int kMostThreads = 256;

  /// Head 0's, row-major.
  const std::byte* weights = nullptr;
  std::ptrdiff_t head_bytes = 0;
  /// A multiple of 32, up to kWideValues.
  int inputs = 0;
  int outputs = 0;
  HeadRows from;
  HeadRows to;
  int rows = 0;
  // Both are multiples of kTileRows.
  int block_rows = 0;
  int stage_rows = 0;

  /// Rows start half a line apart, so that two rows' loads meet no bank conflict.
  TAILRACE_HOST_DEVICE int staged_row_bytes() const { return round_up(2 * inputs, 128) + 64; }
  TAILRACE_HOST_DEVICE int stage_bytes() const { return stage_rows * staged_row_bytes(); }
};

/// The block takes the outputs that `blockIdx.x` says, of head `blockIdx.y`, for the rows that `blockIdx.z` says.
template <typename T, int kMostInputs>
__device__ __forceinline__ void multiply_head(const HeadGemm& gemm, uint32_t shared) {
  constexpr int kMostChunks = kMostInputs / 32;
  const int head = blockIdx.y;
  const int quad = lane_index() / 4;
  const int in_quad = lane_index() % 4;
  const int first_output = (blockIdx.x * (blockDim.x / kWarpLanes) + warp_index()) * HeadGemm::kWarpOutputs;
  const int chunks = first_output < gemm.outputs ? gemm.inputs / 32 : 0;

  // Both operands take a chunk's inputs in the same shuffled order. The outputs' order gives a lane 4 adjacent sums.
  uint4 weights[kMostChunks][2];
  const auto* own = reinterpret_cast<const uint4*>(gemm.weights + head * gemm.head_bytes) + in_quad;
#pragma unroll
  for (int chunk = 0; chunk < kMostChunks; ++chunk) {
#pragma unroll
    for (int tile = 0; tile < 2 && chunk < chunks; ++tile) {
      const int output = first_output + quad / 2 * 4 + 2 * tile + quad % 2;
      weights[chunk][tile] = load_weights_early(own + output * (gemm.inputs / kVectorValues) + 4 * chunk);
    }
  }
  wait_for_inputs();

  const int first_row = blockIdx.z * gemm.block_rows;
  const int end_row = min(first_row + gemm.block_rows, gemm.rows);
  const auto stage_of = [&](int tile) { return shared + tile % kMaxCopyStages * gemm.stage_bytes(); };
  const auto fetch = [&](int tile) {
    const int start = first_row + tile * gemm.stage_rows;
    const uint32_t stage = stage_of(tile);
    for (int row = threadIdx.x / 8; row < min(gemm.stage_rows, end_row - start); row += blockDim.x / 8) {
      const auto* source = reinterpret_cast<const uint4*>(gemm.from.head<T>(start + row, head));
      for (int vector = threadIdx.x % 8; vector < gemm.inputs / kVectorValues; vector += 8) {
        copy_async(stage + row * gemm.staged_row_bytes() + 16 * vector, source + vector);
      }
    }
    commit_copies();
  };
#pragma unroll 1
  for (int tile = 0; tile < kMaxCopyStages - 1; ++tile) fetch(tile);
  int tile = 0;
  int rows_left = 0;
  uint32_t rows = 0;
  for (int row = first_row + quad; row - quad < end_row; row += HeadGemm::kTileRows) {
    if (rows_left == 0) {
      wait_for_copies<kMaxCopyStages - 2>();
      __syncthreads();
      fetch(tile + kMaxCopyStages - 1);
      rows = stage_of(tile++) + quad * gemm.staged_row_bytes() + 16 * in_quad;
      rows_left = gemm.stage_rows;
    }
    float sums[2][2][4] = {};
    // Each chunk is loaded while the one before is multiplied. The one after the last is padding.
    uint4 next[] = {load_shared(rows), load_shared(rows + 8 * gemm.staged_row_bytes())};
#pragma unroll
    for (int chunk = 0; chunk < kMostChunks; ++chunk) {
      if (chunk >= chunks) break;
      const uint4 upper = next[0];
      const uint4 lower = next[1];
      next[0] = load_shared(rows + 64 * (chunk + 1));
      next[1] = load_shared(rows + 64 * (chunk + 1) + 8 * gemm.staged_row_bytes());
#pragma unroll
      for (int part = 0; part < 2; ++part) {
        const uint4& by = weights[chunk][part];
        multiply_add<T>(sums[part][0], {upper.x, lower.x, upper.y, lower.y}, by.x, by.y);
        multiply_add<T>(sums[part][1], {upper.z, lower.z, upper.w, lower.w}, by.z, by.w);
      }
    }
    rows += HeadGemm::kTileRows * gemm.staged_row_bytes();
    rows_left -= HeadGemm::kTileRows;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (chunks == 0 || row + 8 * half >= end_row) break;
      const auto sum = [&](int part, int index) {
        return sums[part][0][2 * half + index] + sums[part][1][2 * half + index];
      };
      *reinterpret_cast<uint2*>(gemm.to.head<T>(row + 8 * half, head) + first_output + 4 * in_quad) =
          pack_quad<T>({sum(0, 0), sum(0, 1), sum(1, 0), sum(1, 1)});
    }
  }
}

}  // namespace tailrace::cuda
