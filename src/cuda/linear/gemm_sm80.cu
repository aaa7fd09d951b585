// GEMM by mma.sync. A block takes one tile, or its share under stream-K. Each warp unpacks one panel and multiplies it
// by all the tile's rows.
#include <algorithm>

#include "cuda/linear/dense_reader.cuh"
#include "cuda/linear/stream_k.cuh"

namespace tailrace::cuda {
namespace {

constexpr int kInputRowBytes = kChunkInputs * 2;
constexpr int kInputRowVectors = kChunkInputs / kVectorValues;

constexpr int threads_of(int rows) { return Tiling::sm80_panels(rows) * kWarpLanes; }

struct Arguments {
  PackedMatrix matrix;
  Epilogue epilogue;
  TileSchedule tiles;
  Rows input;
  int stages;
  int stage_bytes;
};

/// As copy_async_or_zero if `wanted`, with no branch that would keep MMAs from moving past it.
__device__ __forceinline__ void copy_async_if(bool wanted, uint32_t epilogue, const void* source, bool present = true) {
  asm volatile(
      "{ .reg .pred wanted; setp.ne.b32 wanted, %3, 0; @wanted cp.async.cg.shared.global [%0], [%1], 16, %2; }" ::"r"(
          epilogue),
      "l"(source), "r"(present ? 16 : 0), "r"(static_cast<int>(wanted))
      : "memory");
}

/// A thread's share of the copies into a stage, which holds a chunk of every row, then a chunk of each panel.
/// All its addresses are worked out once, since the tensor cores idle while a warp computes addresses.
template <typename Reader, int kRows>
class StageCopies {
 public:
  __device__ StageCopies(const Arguments& arguments, const Tile& tile, int rows)
      : row_bytes_(arguments.matrix.inputs * 2),
        chunk_bytes_(arguments.matrix.chunk_bytes()),
        end_chunk_(tile.end_chunk),
        rows_left_(rows - threadIdx.x / kInputRowVectors) {
    const PackedMatrix& matrix = arguments.matrix;
    const int own_row = threadIdx.x / kInputRowVectors;
    const int vector = threadIdx.x % kInputRowVectors;
    chunks_present_ = ceil_div(matrix.inputs - vector * kVectorValues, kChunkInputs);
    const int own_bytes = min(vector * 16, row_bytes_ - 16);
    input_ = static_cast<const std::byte*>(arguments.input.data) +
             static_cast<size_t>(tile.first_row + own_row) * row_bytes_ + own_bytes;
    input_place_ = swizzled_offset<kInputRowBytes>(own_row, vector);
    // A warp past the last panel repeats it, and stores nothing.
    const int panel = min(tile.first_panel + warp_index(), matrix.panels() - 1);
    weights_place_ = kRows * kInputRowBytes + warp_index() * panel_stride<Reader>(matrix);
    if constexpr (kReadsDense<Reader>) {
      weights_ = matrix.weights + static_cast<size_t>(panel * kPanelOutputs + own_row % 2) * row_bytes_ + own_bytes;
      weights_place_ += (vector / 8 * 4 + own_row % 2) * Reader::kBoxBytes;
    } else {
      weights_ = matrix.chunk(panel, 0) + lane_index() * 16;
      weights_place_ += lane_index() * 16;
    }
  }

  __device__ __forceinline__ void fetch_weights(uint32_t stage, int chunk) const {
    const bool wanted = chunk < end_chunk_;
    if constexpr (kReadsDense<Reader>) {
      const bool present = chunk < chunks_present_;
      const std::byte* source = weights_ + (present ? chunk * kInputRowBytes : 0);
#pragma unroll
      for (int output = 0; output < kPanelOutputs; output += 2) {
        const int place = output % 4 * Reader::kBoxBytes + swizzled_offset<kBoxRowBytes>(output / 4, lane_index() % 8);
        copy_async_if(wanted, stage + weights_place_ + place, source + output * row_bytes_, present);
      }
    } else {
      const std::byte* source = weights_ + chunk * chunk_bytes_;
#pragma unroll
      for (int offset = 0; offset <= Reader::kValueBytes; offset += kStepBytes) {
        const bool is_within = offset < Reader::kValueBytes || offset + lane_index() * 16 < chunk_bytes_;
        copy_async_if(wanted && is_within, stage + weights_place_ + offset, source + offset);
      }
    }
  }

  /// Rows past the last keep what they held, which reaches no stored sum.
  __device__ __forceinline__ void fetch_input(uint32_t stage, int chunk) const {
    constexpr int kTurnRows = threads_of(kRows) / kInputRowVectors;
    const bool present = chunk < chunks_present_;
    const int rows = chunk < end_chunk_ ? rows_left_ : 0;
    const std::byte* source = input_ + (present ? chunk * kInputRowBytes : 0);
#pragma unroll
    for (int row = 0; row < kRows; row += kTurnRows) {
      copy_async_if(row < rows, stage + input_place_ + row * kInputRowBytes, source + row * row_bytes_, present);
    }
  }

 private:
  int row_bytes_;
  int chunk_bytes_;
  int end_chunk_;
  int rows_left_;
  /// The chunks in which the thread's vector lies within a row.
  int chunks_present_;
  const std::byte* input_;
  const std::byte* weights_;
  int input_place_;
  int weights_place_;
};

template <typename Reader, int kRows>
__device__ __forceinline__ void multiply_tile(const Arguments& arguments, const Tile& tile, uint32_t first_stage) {
  using T = typename Reader::Element;
  const PackedMatrix& matrix = arguments.matrix;
  const int own_weights = kRows * kInputRowBytes + warp_index() * panel_stride<Reader>(matrix);
  const StageCopies<Reader, kRows> copies(arguments, tile, tile.rows);
  const int lead = arguments.stages - 1;
  const uint32_t last_stage = first_stage + lead * arguments.stage_bytes;

  wait_for_inputs();
#pragma unroll 1
  for (int stage = 0; stage < lead; ++stage) {
    copies.fetch_weights(first_stage + stage * arguments.stage_bytes, tile.first_chunk + stage);
    copies.fetch_input(first_stage + stage * arguments.stage_bytes, tile.first_chunk + stage);
    commit_copies();
  }

  const OutputScales<Reader> scales(matrix, tile.first_panel + warp_index());
  PanelSums<kRows> sums = {};
  uint32_t stage = first_stage;
  uint32_t drained = last_stage;
#pragma unroll 1
  for (int chunk = tile.first_chunk; chunk < tile.end_chunk; ++chunk) {
    wait_for_copies(lead - 1);
    __syncthreads();
    Reader reader(stage + own_weights, matrix.group_shift());
    // Each step's weights are unpacked during the MMAs of the step before.
    StepOperands weights[2];
    reader.template read<true>(0, weights[0]);
#pragma unroll
    for (int step = 0; step < kChunkSteps; ++step) {
      if (step + 1 < kChunkSteps) reader.template read<true>(step + 1, weights[(step + 1) % 2]);
#pragma unroll
      for (int half_step = 0; half_step < 2; ++half_step) {
        mma_accumulate<T, kRows, kInputRowBytes>(sums, weights[step % 2], half_step, stage, 4 * step + 2 * half_step);
        if (step == 0 && half_step == 0) copies.fetch_weights(drained, chunk + lead);
        if (step == 0 && half_step == 1) copies.fetch_input(drained, chunk + lead);
      }
      if (step == 0) commit_copies();
    }
    drained = stage;
    stage = stage == last_stage ? first_stage : stage + arguments.stage_bytes;
  }
  scales.apply(sums);
  if (!arguments.tiles.settle<kRows>(tile, warp_index(), sums)) return;
  // Never by Hopper's add to memory, so that a Hopper GPU can stand in for the others.
  store_panel<T, kRows, false, false>(arguments.epilogue, tile.split * arguments.input.count + tile.first_row,
                                      tile.rows, tile.first_panel + warp_index(), sums);
}

template <typename Reader, int kRows>
__global__ void __launch_bounds__(threads_of(kRows), kRows <= 64 ? 2 : 1)
    gemm_kernel(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(128) std::byte shared[];
  let_next_kernel_start();
  Tile tile;
#pragma unroll 1
  for (int turn = 0; arguments.tiles.find<kRows>(turn, tile); ++turn) {
    if (turn > 0) __syncthreads();  // Every warp has read the last stage.
    multiply_tile<Reader, kRows>(arguments, tile, shared_address(shared));
    if (!Tiling::may_stream(kRows)) break;
  }
}

}  // namespace

void gemm_sm80(Launcher& launcher, const Rows& input, const PackedMatrix& matrix, const Tiling& tiling,
               const Epilogue& epilogue, const LinearScratch& scratch) {
  const int stage_bytes = tiling.stage_bytes(matrix);
  const int stages = std::clamp(launcher.limits().shared_bytes_each(tiling.sharers) / stage_bytes, 2, kMaxCopyStages);
  const TileList tiles(tiling, matrix, input.count);
  const int blocks = tiling.stream_k ? tiling.persistent_blocks(launcher.limits(), matrix, input.count) : tiles.size();
  with_any_reader(matrix, [&]<typename Reader>(Reader*) {
    auto kernel = gemm_kernel<Reader, 64>;
    if constexpr (!kReadsDense<Reader>) {
      if (tiling.rows == 16) kernel = gemm_kernel<Reader, 16>;
      if (tiling.rows == 32) kernel = gemm_kernel<Reader, 32>;
      if constexpr (Reader::kValueBytes == kChunkNibbleBytes) {
        if (tiling.rows == 128) kernel = gemm_kernel<Reader, 128>;
      }
    }
    launcher.launch(kernel, {dim3(blocks), threads_of(tiling.rows), stages * stage_bytes},
                    {matrix, epilogue, {tiles, tiling, matrix.chunks(), blocks, scratch}, input, stages, stage_bytes});
  });
}

}  // namespace tailrace::cuda
