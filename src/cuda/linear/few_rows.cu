// Products with at most 8 rows, where all that counts is to keep the weights streaming.
//
// A block owns whole panels and its warps share the inputs between them, so the sums meet in shared memory in an order
// that the matrix's shape alone decides. Each warp feeds a ring of its own, and fills it with weights before the kernel
// ahead of it has finished.
#include <algorithm>

#include "cuda/linear/dequantize.cuh"
#include "cuda/linear/epilogue.cuh"
#include "cuda/tune.h"

namespace tailrace::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpLanes;
constexpr int kPanelQuads = kPanelOutputs / 4;
/// The quads of f32 input that a thread holds while it normalises.
constexpr int kHeldQuads = 16;
/// Sets rows of input 4 banks apart.
constexpr int kRowPadding = 16;

struct Arguments {
  PackedMatrix matrix;
  Destination destination;
  const void* input;
  const float* norm_weight;
  float norm_epsilon;
  int rows;
  int stages;
  int slot_bytes;
  /// From one row of input to the next in shared memory.
  int input_pitch;
  int trigger_late;
};

template <typename T, bool kOneGroup>
struct QuantizedWeights {
  static constexpr int kInputs = kChunkInputs;

  static __host__ __device__ int bytes(const PackedMatrix& matrix) {
    return kOneGroup ? kChunkNibbleBytes + kGroupBytes : matrix.chunk_bytes();
  }

  static __device__ void fetch(uint32_t slot, const PackedMatrix& matrix, int panel, int piece) {
    const size_t chunk = static_cast<size_t>(panel) * matrix.chunks() + piece;
    copy_chunk_async(slot, matrix.weights + chunk * bytes(matrix), bytes(matrix));
  }

  /// Scales apply to a group's sums in f32, which is exact and cheaper than scaling each weight.
  static __device__ void multiply(PanelSums<8>& sums, uint32_t slot, const PackedMatrix& matrix, uint32_t input) {
    ChunkReader<T, kOneGroup> reader(slot, matrix.group_shift());
    float group_sums[2][4] = {};
#pragma unroll
    for (int step = 0; step < kChunkSteps; ++step) {
      StepOperands weights;
      reader.template read<false>(step, weights);
      const uint4 values = load_matrices(input + step * kStepInputs * 2);
#pragma unroll
      for (int part = 0; part < 2; ++part) {
        multiply_add<T>(group_sums[part], weights[part][0], values.x, values.y);
        multiply_add<T>(group_sums[part], weights[part][1], values.z, values.w);
        if (kOneGroup && step < kChunkSteps - 1) continue;
#pragma unroll
        for (int index = 0; index < 4; ++index) {
          sums[part][0][index] += group_sums[part][index] * reader.scale(2 * part + index / 2);
          group_sums[part][index] = 0;
        }
      }
    }
  }
};

template <typename T>
struct DenseWeights {
  static constexpr int kInputs = 64;
  static constexpr int kRowBytes = kInputs * 2;

  static __host__ __device__ int bytes(const PackedMatrix&) { return kPanelOutputs * kRowBytes; }

  /// Output 4g + j goes to row 8j + g, so that lanes end with the same quads as from a 4-bit matrix.
  static __device__ void fetch(uint32_t slot, const PackedMatrix& matrix, int panel, int piece) {
    const int within_quad = lane_index() / 8;
    const int vector = lane_index() % 8;
    const int input = piece * kInputs + vector * kVectorValues;
    const bool present = input < matrix.inputs;
    const T* source = reinterpret_cast<const T*>(matrix.weights) +
                      static_cast<size_t>(panel * kPanelOutputs + within_quad) * matrix.inputs + (present ? input : 0);
#pragma unroll
    for (int quad = 0; quad < kPanelQuads; ++quad) {
      copy_async_or_zero(slot + swizzled_offset<kRowBytes>(8 * within_quad + quad, vector),
                         source + 4 * quad * matrix.inputs, present);
    }
  }

  static __device__ void multiply(PanelSums<8>& sums, uint32_t slot, const PackedMatrix&, uint32_t input) {
#pragma unroll
    for (int step = 0; step < kInputs / kStepInputs; ++step) {
      const uint4 values = load_matrices(input + step * kStepInputs * 2);
#pragma unroll
      for (int part = 0; part < 2; ++part) {
        const int row = 16 * part + lane_index() % 16;
        const int vector = 4 * step + lane_index() / 16;
        multiply_add<T>(sums[part][0], load_matrices(slot + swizzled_offset<kRowBytes>(row, vector)), values.x, values.y);
        multiply_add<T>(sums[part][0], load_matrices(slot + swizzled_offset<kRowBytes>(row, vector + 2)), values.z,
                        values.w);
      }
    }
  }
};

/// Waits for the input, and leaves it normalised in `resident`, zero up to its pitch. `scratch` holds kRows x kWarps.
template <typename T, int kRows>
__device__ void normalize_input(const Arguments& arguments, std::byte* resident, float* scratch) {
  constexpr int kQuads = kHeldQuads / kRows;
  const int quads = arguments.matrix.inputs / 4;
  float4 weights[kQuads];
  float4 values[kRows][kQuads];
#pragma unroll
  for (int held = 0; held < kQuads; ++held) {
    const int quad = held * kThreads + threadIdx.x;
    weights[held] = quad < quads ? reinterpret_cast<const float4*>(arguments.norm_weight)[quad] : float4{};
  }
  wait_for_inputs();
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
#pragma unroll
    for (int held = 0; held < kQuads; ++held) {
      const int quad = held * kThreads + threadIdx.x;
      const bool present = row < arguments.rows && quad < quads;
      values[row][held] = present ? static_cast<const float4*>(arguments.input)[row * quads + quad] : float4{};
    }
  }
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    float squares = 0;
#pragma unroll
    for (const float4 value : values[row]) squares += sum_of_squares(value);
    squares = warp_sum(squares);
    if (lane_index() == 0) scratch[row * kWarps + threadIdx.x / kWarpLanes] = squares;
  }
  __syncthreads();
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    if (row >= arguments.rows) break;
    float squares = 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) squares += scratch[row * kWarps + warp];
    const float scale = rsqrtf(squares / arguments.matrix.inputs + arguments.norm_epsilon);
#pragma unroll
    for (int held = 0; held < kQuads; ++held) {
      const int quad = held * kThreads + threadIdx.x;
      if (quad * 8 < arguments.input_pitch - kRowPadding) {
        reinterpret_cast<uint2*>(resident + row * arguments.input_pitch)[quad] =
            pack_quad<T>(values[row][held] * scale * weights[held]);
      }
    }
  }
  __syncthreads();
}

/// A warp starts copying kInputs of every row, from `first_input` on, to shared memory.
template <typename T, int kInputs>
__device__ void fetch_input(uint32_t destination, const Arguments& arguments, int first_input) {
  constexpr int kVectors = kInputs / kVectorValues;
  const int vector = lane_index() % kVectors;
  const int input = first_input + vector * kVectorValues;
  const bool present = input < arguments.matrix.inputs;
  const T* source = static_cast<const T*>(arguments.input) + (present ? input : 0);
#pragma unroll 1
  for (int row = lane_index() / kVectors; row < arguments.rows; row += kWarpLanes / kVectors) {
    copy_async_or_zero(destination + row * arguments.input_pitch + vector * 16, source + row * arguments.matrix.inputs,
                       present);
  }
}

/// A warp's place in its share of the matrix.
struct Cursor {
  int panel;
  int piece;

  __device__ void advance(int pieces) {
    piece += kWarps;
    if (piece < pieces) return;
    piece %= kWarps;
    panel += gridDim.x;
  }
};

__host__ __device__ int warp_sums_bytes(int rows) { return 2 * kWarps * rows * kPanelQuads * sizeof(float4); }

/// Shared memory holds the warps' rings, their sums for two panels, and with kNormed the whole input.
/// Without a norm, each slot holds its piece of the input after its weights.
template <typename T, typename Weights, bool kNormed>
__global__ void __launch_bounds__(kThreads, 2) few_rows_kernel(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(128) std::byte shared[];
  const PackedMatrix& matrix = arguments.matrix;
  const int warp = warp_index();
  const int lane = lane_index();
  const int rows = arguments.rows;
  const int panels = matrix.panels();
  const int pieces = ceil_div(matrix.inputs, Weights::kInputs);
  const int weight_bytes = Weights::bytes(matrix);
  const int ring_bytes = arguments.stages * arguments.slot_bytes;
  const uint32_t ring = shared_address(shared) + warp * ring_bytes;
  float4* warp_sums = reinterpret_cast<float4*>(shared + kWarps * ring_bytes);
  std::byte* resident = shared + kWarps * ring_bytes + warp_sums_bytes(rows);

  const Cursor start{warp < pieces ? static_cast<int>(blockIdx.x) : panels, warp};
  Cursor ahead = start;
  if (!arguments.trigger_late) let_next_kernel_start();
  for (int stage = 0; stage < arguments.stages && ahead.panel < panels; ++stage, ahead.advance(pieces)) {
    Weights::fetch(ring + stage * arguments.slot_bytes, matrix, ahead.panel, ahead.piece);
    if (kNormed) commit_copies();
  }
  if constexpr (kNormed) {
    if (matrix.inputs <= kThreads * kHeldQuads) {
      normalize_input<T, 4>(arguments, resident, reinterpret_cast<float*>(warp_sums));
    } else {
      normalize_input<T, 2>(arguments, resident, reinterpret_cast<float*>(warp_sums));
    }
    // A ring that was not filled has fewer groups than the loop below counts on.
    if (ahead.panel >= panels) wait_for_copies<0>();
  } else {
    wait_for_inputs();
    Cursor behind = start;
    for (int stage = 0; stage < arguments.stages; ++stage, behind.advance(pieces)) {
      if (behind.panel < panels) {
        fetch_input<T, Weights::kInputs>(ring + stage * arguments.slot_bytes + weight_bytes, arguments,
                                         behind.piece * Weights::kInputs);
      }
      commit_copies();
    }
  }
  if (arguments.trigger_late) let_next_kernel_start();

  // Columns of the product past the last row repeat that row.
  const int lane_input = min(lane % 8, rows - 1) * arguments.input_pitch + lane / 8 * 16;
  const int own_row = threadIdx.x / kPanelQuads;
  uint32_t slot = ring;
  int turn = 0;
  for (int panel = blockIdx.x; panel < panels; panel += gridDim.x, turn ^= 1) {
    const int own_output = panel * kPanelOutputs + threadIdx.x % kPanelQuads * 4;
    const bool stores = own_row < rows && has_output(arguments.destination, own_output);
    const float4 addend = stores ? load_addend(arguments.destination, own_row, own_output) : float4{};

    PanelSums<8> sums = {};
    for (int piece = warp; piece < pieces; piece += kWarps) {
      wait_for_copies(arguments.stages - 1);
      __syncwarp();
      const uint32_t input = kNormed ? shared_address(resident) + piece * Weights::kInputs * 2 : slot + weight_bytes;
      Weights::multiply(sums, slot, matrix, input + lane_input);
      __syncwarp();
      if (ahead.panel < panels) {
        Weights::fetch(slot, matrix, ahead.panel, ahead.piece);
        if (!kNormed) fetch_input<T, Weights::kInputs>(slot + weight_bytes, arguments, ahead.piece * Weights::kInputs);
        ahead.advance(pieces);
      }
      commit_copies();
      slot += arguments.slot_bytes;
      if (slot == ring + ring_bytes) slot = ring;
    }

    float4* of_warps = warp_sums + turn * kWarps * rows * kPanelQuads;
#pragma unroll
    for (int index = 0; index < 2; ++index) {
      const int row = lane_row(index);
      if (row < rows) of_warps[(warp * rows + row) * kPanelQuads + lane / 4] = lane_quad<8>(sums, index);
    }
    __syncthreads();
    if (stores) {
      float4 total = of_warps[threadIdx.x];
#pragma unroll
      for (int other = 1; other < kWarps; ++other) total = total + of_warps[other * rows * kPanelQuads + threadIdx.x];
      store_quad<T>(arguments.destination, own_row, own_output, total + addend);
    }
  }
}

template <typename T, typename Weights>
void launch(Launcher& launcher, Arguments arguments) {
  const CardLimits& limits = launcher.limits();
  const bool normed = arguments.norm_weight != nullptr;
  const int staged_inputs = normed ? round_up(arguments.matrix.inputs, Weights::kInputs) : Weights::kInputs;
  arguments.input_pitch = staged_inputs * 2 + kRowPadding;
  const int input_bytes = arguments.rows * arguments.input_pitch;
  arguments.slot_bytes = round_up(Weights::bytes(arguments.matrix) + (normed ? 0 : input_bytes), 128);
  const int fixed_bytes = warp_sums_bytes(arguments.rows) + (normed ? input_bytes : 0);
  const int stage_bytes = kWarps * arguments.slot_bytes;

  // Half of a multiprocessor is left for the next kernel to start in.
  const int budget = limits.hopper ? limits.shared_bytes_each(2) : limits.block_shared_bytes;
  arguments.stages = std::min((budget - fixed_bytes) / stage_bytes, tune("FEW_STAGES", kMaxCopyStages));
  arguments.trigger_late = tune("LATE", 0);
  const int panels = arguments.matrix.panels();
  const int blocks = ceil_div(panels, ceil_div(panels, limits.multiprocessors * tune("FEW_BLOCKS", 1)));
  launcher.launch(normed ? few_rows_kernel<T, Weights, true> : few_rows_kernel<T, Weights, false>,
                  {dim3(blocks), kThreads, fixed_bytes + arguments.stages * stage_bytes}, arguments);
}

}  // namespace

bool few_rows_can_normalize(int rows, int inputs) {
  if (rows > tune("FUSE_ROWS", 4)) return false;
  return inputs <= kThreads * kHeldQuads * (rows <= 2 ? 2 : 1);
}

void multiply_few_rows(Launcher& launcher, const Rows& input, const Norm* norm, const PackedMatrix& matrix,
                       const Destination& destination) {
  Arguments arguments{.matrix = matrix, .destination = destination, .input = input.data, .rows = input.count};
  if (norm != nullptr) {
    arguments.norm_weight = values_of(*norm->weight);
    arguments.norm_epsilon = norm->epsilon;
  }
  if (matrix.quantized()) {
    with_quantization(matrix, [&]<typename T, typename OneGroup>(T, OneGroup) {
      launch<T, QuantizedWeights<T, OneGroup::value>>(launcher, arguments);
    });
  } else {
    with_type(matrix.compute_type, [&]<typename T>(T) { launch<T, DenseWeights<T>>(launcher, arguments); });
  }
}

}  // namespace tailrace::cuda
