// Grouped GEMM by mma.sync. A block takes one tile; each warp unpacks one panel and multiplies it by as many rows
// as the tile has.
#include <algorithm>

#include "cuda/experts/grouped_gemm.cuh"

namespace tailrace::cuda {
namespace {

constexpr int kTileRows = 64;
constexpr int kMostWarps = 8;

struct Arguments {
  GroupedGemm gemm;
  TileGrid grid;
  int stages;
};

template <typename Weights>
constexpr int kInputBytes = kTileRows* Weights::kInputs * 2;

/// A stage holds a piece of every row, then a piece of each warp's panel.
template <typename T, typename Weights>
__global__ void __launch_bounds__(kMostWarps* kWarpLanes, 2)
    groups_kernel(const __grid_constant__ Arguments arguments) {
  constexpr int kRowVectors = Weights::kInputs / kVectorValues;
  extern __shared__ __align__(128) std::byte shared[];
  __shared__ int input_rows[kTileRows];
  __shared__ __align__(8) int pairs[kTileRows];
  const GroupedGemm& gemm = arguments.gemm;
  const PackedMatrix& matrix = gemm.bank.first;
  let_next_kernel_start();
  wait_for_inputs();
  GroupTile tile;
  if (!TileFinder().find(arguments.grid, blockIdx.x, tile)) return;
  if (threadIdx.x < kTileRows) {
    pairs[threadIdx.x] = threadIdx.x < tile.rows ? tile.pairs[threadIdx.x] : -1;
    input_rows[threadIdx.x] = pairs[threadIdx.x] / gemm.sharers;
  }
  tile.pairs = pairs;
  __syncthreads();

  const int lane = lane_index();
  const int panel = tile.first_panel + warp_index();
  const int pieces = ceil_div(matrix.inputs, Weights::kInputs);
  const int stage_bytes = kInputBytes<Weights> + arguments.grid.tile_panels * Weights::bytes(matrix);
  const int own_weights = kInputBytes<Weights> + warp_index() * Weights::bytes(matrix);
  // A warp past the last panel repeats it, and stores nothing.
  const std::byte* weights = Weights::locate(matrix, min(panel, matrix.panels() - 1)) + tile.expert * gemm.bank.stride;
  const auto stage_at = [&](int stage) { return shared_address(shared) + stage * stage_bytes; };
  const auto fetch = [&](int stage, int piece) {
    if (piece < pieces) {
      Weights::fetch(stage_at(stage) + own_weights, matrix, weights + piece * Weights::stride(matrix), piece);
      const int vector = threadIdx.x % kRowVectors;
      const int input = piece * Weights::kInputs + vector * kVectorValues;
      const bool present = input < matrix.inputs;
      // Rows past the last keep what they held, which reaches no stored sum.
#pragma unroll 1
      for (int row = threadIdx.x / kRowVectors; row < tile.rows; row += blockDim.x / kRowVectors) {
        copy_async_or_zero(stage_at(stage) + vector / kBoxRowVectors * kTileRows * kBoxRowBytes +
                               swizzled_offset<kBoxRowBytes>(row, vector % kBoxRowVectors),
                           element_at<T>(gemm.input, input_rows[row], present ? input : 0), present);
      }
    }
    commit_copies();
  };

  const int lead = arguments.stages - 1;
#pragma unroll 1
  for (int stage = 0; stage < lead; ++stage) fetch(stage, stage);
  PanelSums<kTileRows> sums = {};
  int stage = 0;
#pragma unroll 1
  for (int piece = 0; piece < pieces; ++piece) {
    wait_for_copies(lead - 1);
    __syncthreads();
    fetch(stage == 0 ? lead : stage - 1, piece + lead);
    PieceReader<T, Weights> reader(stage_at(stage) + own_weights, matrix.group_shift());
#pragma unroll
    for (int step = 0; step < Weights::kInputs / kStepInputs; ++step) {
      StepOperands operands;
      reader.template read<true>(step, operands);
      const int vector = 4 * step + lane / 8;
      const uint32_t input = stage_at(stage) + step * kStepInputs / kBoxColumns * kTileRows * kBoxRowBytes +
                             swizzled_offset<kBoxRowBytes>(lane % 8, vector % kBoxRowVectors);
#pragma unroll
      for (int first = 0; first < kTileRows; first += 16) {
        if (first > 0 && first >= tile.rows) break;
        const uint4 values[2] = {load_matrices(input + first * kBoxRowBytes),
                                 load_matrices(input + (first + 8) * kBoxRowBytes)};
#pragma unroll
        for (int index = 0; index < 4; ++index) {
          const uint4& rows = values[index / 2];
          float(&to)[4] = sums[index % 2][first / 8 + index / 2];
          multiply_add<T>(to, operands[index % 2][0], rows.x, rows.y);
          multiply_add<T>(to, operands[index % 2][1], rows.z, rows.w);
        }
      }
    }
    stage = stage == lead ? 0 : stage + 1;
  }
  store_pairs<T, Weights, kTileRows>(gemm, tile, warp_index(), sums);
}

}  // namespace

void grouped_gemm_sm80(Launcher& launcher, const Mixture& mixture, const GroupedGemm& gemm) {
  with_weights(gemm.bank.first, [&]<typename T, typename Weights>(T, Weights) {
    constexpr int kStaticBytes = 2 * kTileRows * sizeof(int);
    const auto stage_bytes = [&](int panels) {
      return kInputBytes<Weights> + panels * Weights::bytes(gemm.bank.first);
    };
    const auto stages_for = [&](int panels, int sharers) {
      return (launcher.limits().shared_bytes_each(sharers) - kStaticBytes) / stage_bytes(panels);
    };
    const int panels = stages_for(kMostWarps, 1) >= 2 ? kMostWarps : kMostWarps / 2;
    const int column_tiles = ceil_div(gemm.bank.first.panels(), panels);
    Arguments arguments{gemm, {mixture.scratch.members, mixture.counts(), kTileRows, panels, column_tiles}};
    // However the rows are routed, there are no more.
    const int row_tiles = std::min(mixture.pairs(), mixture.held + mixture.pairs() / kTileRows);
    // Two blocks to a multiprocessor hide each other's start and end.
    arguments.stages = std::min(stages_for(panels, stages_for(panels, 2) >= 2 ? 2 : 1), kMaxCopyStages);
    launcher.launch(groups_kernel<T, Weights>,
                    {dim3(row_tiles * column_tiles), panels * kWarpLanes, arguments.stages * stage_bytes(panels)},
                    arguments);
  });
}

}  // namespace tailrace::cuda
