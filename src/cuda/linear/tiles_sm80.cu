// 4-bit products by mma.sync. A block takes one tile; each warp unpacks one panel and multiplies it by all the tile's
// rows.
#include <algorithm>

#include "cuda/linear/dequantize.cuh"
#include "cuda/linear/panel_sums.cuh"
#include "cuda/linear/tiles.cuh"

namespace tailrace::cuda {
namespace {

constexpr int kMaxThreads = 8 * kWarpLanes;
constexpr int kInputRowBytes = kChunkInputs * 2;
constexpr int kInputRowVectors = kChunkInputs / kVectorValues;

struct Arguments {
  PackedMatrix matrix;
  Destination destination;
  TileList tiles;
  Rows input;
  int stages;
  int stage_bytes;
};

/// A stage holds a chunk of every row, then a chunk of each warp's panel.
template <typename T, int kRows, bool kOneGroup>
__global__ void __launch_bounds__(Tiling::most_panels(kRows) * kWarpLanes)
    tiles_kernel(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(128) std::byte shared[];
  const PackedMatrix& matrix = arguments.matrix;
  const Tile tile = arguments.tiles[blockIdx.x];
  const int lane = lane_index();
  const int panel = tile.first_panel + warp_index();
  const int rows = min(kRows, arguments.input.count - tile.first_row);
  const int chunk_bytes = matrix.chunk_bytes();
  const int own_weights = kRows * kInputRowBytes + warp_index() * chunk_bytes;
  // A warp past the last panel repeats it, and stores nothing.
  const std::byte* panel_chunks = matrix.chunk(min(panel, matrix.panels() - 1), 0);
  const T* tile_input =
      static_cast<const T*>(arguments.input.data) + static_cast<size_t>(tile.first_row) * matrix.inputs;

  const auto stage_at = [&](int stage) { return shared_address(shared) + stage * arguments.stage_bytes; };
  const auto fetch_weights = [&](int stage, int chunk) {
    copy_chunk_async(stage_at(stage) + own_weights, panel_chunks + chunk * chunk_bytes + lane * 16, chunk_bytes);
  };
  const auto fetch_input = [&](int stage, int chunk) {
    const int vector = threadIdx.x % kInputRowVectors;
    const int input = chunk * kChunkInputs + vector * kVectorValues;
    const bool present = input < matrix.inputs;
    // Rows past the last keep what they held, which reaches no stored sum.
    constexpr int kTurnRows = kMaxThreads / kInputRowVectors;
#pragma unroll 1
    for (int own = threadIdx.x / kInputRowVectors; own < kTurnRows; own += blockDim.x / kInputRowVectors) {
      const uint32_t destination = stage_at(stage) + swizzled_offset<kInputRowBytes>(own, vector);
      const T* source = tile_input + own * matrix.inputs + (present ? input : 0);
#pragma unroll
      for (int first = 0; first < kRows; first += kTurnRows) {
        if (first + own < rows)
          copy_async_or_zero(destination + first * kInputRowBytes, source + first * matrix.inputs, present);
      }
    }
  };

  let_next_kernel_start();
  const int lead = arguments.stages - 1;
  for (int stage = 0; stage < lead && tile.first_chunk + stage < tile.end_chunk; ++stage) {
    fetch_weights(stage, tile.first_chunk + stage);
  }
  wait_for_inputs();
  for (int stage = 0; stage < lead; ++stage) {
    if (tile.first_chunk + stage < tile.end_chunk) fetch_input(stage, tile.first_chunk + stage);
    commit_copies();
  }

  PanelSums<kRows> sums = {};
  int stage = 0;
  for (int chunk = tile.first_chunk; chunk < tile.end_chunk; ++chunk) {
    wait_for_copies(lead - 1);
    __syncthreads();
    if (chunk + lead < tile.end_chunk) {
      const int drained = stage == 0 ? lead : stage - 1;
      fetch_weights(drained, chunk + lead);
      fetch_input(drained, chunk + lead);
    }
    commit_copies();

    ChunkReader<T, kOneGroup> reader(stage_at(stage) + own_weights, matrix.group_shift());
#pragma unroll
    for (int step = 0; step < kChunkSteps; ++step) {
      StepOperands weights;
      reader.template read<true>(step, weights);
#pragma unroll
      for (int half_step = 0; half_step < 2; ++half_step) {
        const uint32_t input = stage_at(stage) + swizzled_offset<kInputRowBytes>(
                                                     lane / 16 * 8 + lane % 8, 4 * step + 2 * half_step + lane / 8 % 2);
#pragma unroll
        for (int row_tile = 0; row_tile < kRows / 8; row_tile += 2) {
          const uint4 values = load_matrices(input + row_tile * 8 * kInputRowBytes);
#pragma unroll
          for (int part = 0; part < 2; ++part) {
            multiply_add<T>(sums[part][row_tile], weights[part][half_step], values.x, values.y);
            multiply_add<T>(sums[part][row_tile + 1], weights[part][half_step], values.z, values.w);
          }
        }
      }
    }
    stage = stage == lead ? 0 : stage + 1;
  }
  store_panel<T, kRows>(arguments.destination, tile.split * arguments.input.count + tile.first_row, rows, panel, sums);
}

}  // namespace

void multiply_tiles_sm80(Launcher& launcher, const Rows& input, const PackedMatrix& matrix, const Tiling& tiling,
                         const Destination& destination) {
  const int stage_bytes = tiling.stage_bytes(matrix);
  const int stages = std::clamp(launcher.limits().shared_bytes_each(tiling.sharers()) / stage_bytes, 2, kMaxCopyStages);
  const TileList tiles(tiling, matrix, input.count);
  with_quantization(matrix, [&]<typename T, typename OneGroup>(T, OneGroup) {
    const auto kernel = tiling.rows == 16   ? tiles_kernel<T, 16, OneGroup::value>
                        : tiling.rows == 32 ? tiles_kernel<T, 32, OneGroup::value>
                        : tiling.rows == 64 ? tiles_kernel<T, 64, OneGroup::value>
                                            : tiles_kernel<T, 128, OneGroup::value>;
    launcher.launch(kernel, {dim3(tiles.size()), tiling.panels * kWarpLanes, stages * stage_bytes},
                    {matrix, destination, tiles, input, stages, stage_bytes});
  });
}

}  // namespace tailrace::cuda
