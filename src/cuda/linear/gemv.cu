// GEMV, for 8 rows at a time. It is bound by memory bandwidth, so its job is to keep the weights streaming.
//
// A block owns whole panels and its warps share the inputs between them, so the sums meet in shared memory in an order
// that the matrix's shape alone decides. Each warp feeds a ring of its own, and fills it with weights before the kernel
// ahead of it has finished.
#include <algorithm>

#include "cuda/linear/fp4_row.cuh"
#include "cuda/linear/gemv_weights.cuh"

namespace tailrace::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpLanes;
/// The quads of f32 input that a thread holds while it normalises.
constexpr int kHeldQuads = 16;
/// Sets rows of input 4 banks apart.
constexpr int kRowPadding = 16;

struct Arguments {
  PackedMatrix matrix;
  Epilogue epilogue;
  const void* input;
  const float* norm_weight;
  float norm_epsilon;
  int rows;
  int stages;
  /// The pieces past its ring that a warp asks L2 for, to keep the memory busy while the input arrives.
  int prefetches;
  int slot_bytes;
  /// From one row of input to the next in shared memory.
  int input_pitch;
  /// Those along x that share the matrix. Each along y takes kMostGemvRows further rows.
  int blocks;
  int shared_bytes;
  /// Each warp asks L2 for so many bytes of it.
  const std::byte* lookahead;
  int lookahead_bytes;
};

/// A block's first panel, and its rows.
struct Share {
  int first_panel;
  int first_row;
  int rows;
};

/// Waits for the input, and leaves it normalised in `resident`, zero up to its pitch. `scratch` holds kRows x
/// kWarps. `meanwhile` runs once the input has been asked for.
template <typename T, int kRows, typename Meanwhile>
__device__ void normalize_input(const Arguments& arguments, std::byte* resident, float* scratch, Meanwhile meanwhile) {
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
  meanwhile();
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

/// Walks a warp's share of the matrix, and starts the copies of each piece.
template <typename T, typename Weights>
class Fetcher {
 public:
  __device__ Fetcher(const Arguments& arguments, const Share& share, int warp, int pieces)
      : arguments_(arguments),
        rows_(share.rows),
        warp_(warp),
        pieces_(pieces),
        panel_(warp < pieces ? share.first_panel : arguments.matrix.panels()) {
    const int inputs = arguments.matrix.inputs;
    const int own_input = lane_index() % kRowVectors * kVectorValues;
    pieces_present_ = ceil_div(inputs - own_input, Weights::kInputs);
    input_ = static_cast<const std::byte*>(arguments.input) +
             ((share.first_row + lane_index() / kRowVectors) * inputs + min(own_input, inputs - kVectorValues)) * 2;
    start_panel();
  }

  __device__ bool done() const { return panel_ >= arguments_.matrix.panels(); }

  __device__ __forceinline__ void fetch_weights(uint32_t slot) const {
    Weights::fetch(slot, arguments_.matrix, weights_, piece_);
  }

  __device__ __forceinline__ void prefetch_weights() const {
    Fetcher far = *this;
#pragma unroll 1
    for (int index = 0; index < arguments_.prefetches && !far.done(); ++index, far.advance()) {
      Weights::prefetch(arguments_.matrix, far.weights_);
    }
  }

  /// This piece of every row of input.
  __device__ __forceinline__ void fetch_input(uint32_t epilogue) const {
    constexpr int kPitch = Weights::kInputs * 2 + kRowPadding;
    const int own_row = lane_index() / kRowVectors;
    const bool present = piece_ < pieces_present_;
    const std::byte* source = input_ + (present ? piece_ * Weights::kInputs * 2 : 0);
    epilogue += own_row * kPitch + lane_index() % kRowVectors * 16;
#pragma unroll 1
    for (int row = own_row; row < rows_; row += kWarpLanes / kRowVectors) {
      copy_async_or_zero(epilogue, source, present);
      epilogue += kWarpLanes / kRowVectors * kPitch;
      source += kWarpLanes / kRowVectors * arguments_.matrix.inputs * 2;
    }
  }

  __device__ __forceinline__ void advance() {
    piece_ += kWarps;
    weights_ += kWarps * Weights::stride(arguments_.matrix);
    if (piece_ < pieces_) return;
    panel_ += arguments_.blocks;
    start_panel();
  }

 private:
  static constexpr int kRowVectors = Weights::kInputs / kVectorValues;

  __device__ void start_panel() {
    piece_ = warp_;
    weights_ = Weights::locate(arguments_.matrix, panel_) + piece_ * Weights::stride(arguments_.matrix);
  }

  const Arguments& arguments_;
  int rows_;
  int warp_;
  int pieces_;
  int panel_;
  int piece_;
  const std::byte* weights_;
  /// The lane's vector of the first piece, and in how many pieces that vector lies within a row.
  const std::byte* input_;
  int pieces_present_;
};

__host__ __device__ int warp_sums_bytes(int rows) { return 2 * kWarps * rows * kPanelQuads * sizeof(float4); }

/// Shared memory holds the warps' rings, their sums for two panels, and with kNormed the whole input.
/// Without a norm, each slot holds its piece of the input after its weights.
template <typename T, typename Weights, bool kNormed>
__device__ __forceinline__ void multiply_share(const Arguments& arguments, const Share& share) {
  extern __shared__ __align__(128) std::byte shared[];
  const PackedMatrix& matrix = arguments.matrix;
  const int warp = warp_index();
  const int lane = lane_index();
  const int rows = share.rows;
  const int panels = matrix.panels();
  const int pieces = ceil_div(matrix.inputs, Weights::kInputs);
  const int weight_bytes = Weights::bytes(matrix);
  const int ring_bytes = arguments.stages * arguments.slot_bytes;
  const uint32_t ring = shared_address(shared) + warp * ring_bytes;
  float4* warp_sums = reinterpret_cast<float4*>(shared + kWarps * ring_bytes);
  std::byte* resident = shared + kWarps * ring_bytes + warp_sums_bytes(rows);

  const Fetcher<T, Weights> start(arguments, share, warp, pieces);
  Fetcher<T, Weights> ahead = start;
  let_next_kernel_start();
#pragma unroll 1
  for (int stage = 0; stage < arguments.stages && !ahead.done(); ++stage, ahead.advance()) {
    ahead.fetch_weights(ring + stage * arguments.slot_bytes);
    if (kNormed) commit_copies();
  }
  if constexpr (kNormed) {
    const auto prefetch = [&] { ahead.prefetch_weights(); };
    if (matrix.inputs <= kThreads * kHeldQuads) {
      normalize_input<T, 4>(arguments, resident, reinterpret_cast<float*>(warp_sums), prefetch);
    } else {
      normalize_input<T, 2>(arguments, resident, reinterpret_cast<float*>(warp_sums), prefetch);
    }
    // A ring that was not filled has fewer groups than the loop below counts on.
    if (ahead.done()) wait_for_copies<0>();
  } else {
    wait_for_inputs();
    Fetcher<T, Weights> behind = start;
#pragma unroll 1
    for (int stage = 0; stage < arguments.stages; ++stage, behind.advance()) {
      if (!behind.done()) behind.fetch_input(ring + stage * arguments.slot_bytes + weight_bytes);
      commit_copies();
    }
    ahead.prefetch_weights();
  }

  // Columns of the MMA's result past the last row repeat that row.
  const int lane_input = min(lane % 8, rows - 1) * arguments.input_pitch + Weights::input_vector(lane / 8) * 16;
  uint32_t slot = ring;
  int turn = 0;
  int lookahead_bytes = arguments.lookahead_bytes;
  const int own_row = threadIdx.x < rows * kPanelQuads ? share.first_row + threadIdx.x / kPanelQuads : arguments.rows;
  for (int panel = share.first_panel; panel < panels; panel += arguments.blocks, turn ^= 1) {
    const QuadStore<T> result(arguments.epilogue, own_row, panel * kPanelOutputs + threadIdx.x % kPanelQuads * 4);
    const OutputScales<Weights> scales(matrix, panel);

    PanelSums<8> sums = {};
#pragma unroll 1
    for (int piece = warp; piece < pieces; piece += kWarps) {
      wait_for_copies(arguments.stages - 1);
      __syncwarp();
      const uint32_t input = kNormed ? shared_address(resident) + piece * Weights::kInputs * 2 : slot + weight_bytes;
      Weights::multiply(sums, slot, matrix, input + lane_input);
      __syncwarp();
      if (!ahead.done()) {
        ahead.fetch_weights(slot);
        if (!kNormed) ahead.fetch_input(slot + weight_bytes);
        ahead.advance();
      } else if (lookahead_bytes > 0) {
        prefetch_run(arguments.lookahead + (share.first_panel * kWarps + warp) * lookahead_bytes, lookahead_bytes);
        lookahead_bytes = 0;
      }
      commit_copies();
      slot += arguments.slot_bytes;
      if (slot == ring + ring_bytes) slot = ring;
    }

    if constexpr (std::is_same_v<Weights, Fp4RowWeights<T>>) Weights::gather(sums);
    scales.apply(sums);
    float4* of_warps = warp_sums + turn * kWarps * rows * kPanelQuads;
#pragma unroll
    for (int index = 0; index < 2; ++index) {
      const int row = lane_row(index);
      if (row < rows) of_warps[(warp * rows + row) * kPanelQuads + lane / 4] = lane_quad<8>(sums, index);
    }
    __syncthreads();
    if (result.exists()) {
      float4 total = of_warps[threadIdx.x];
#pragma unroll
      for (int other = 1; other < kWarps; ++other) total = total + of_warps[other * rows * kPanelQuads + threadIdx.x];
      result.store(total);
    }
  }
}

template <typename T, typename Weights, bool kNormed>
__global__ void __launch_bounds__(kThreads, 2) gemv_kernel(const __grid_constant__ Arguments arguments) {
  const int first_row = kNormed ? 0 : blockIdx.y * kMostGemvRows;
  multiply_share<T, Weights, kNormed>(
      arguments, {static_cast<int>(blockIdx.x), first_row, min(arguments.rows - first_row, kMostGemvRows)});
}

struct PairArguments {
  Arguments wide;
  Arguments narrow;
};

template <typename T, typename Weights, bool kNormed>
__global__ void __launch_bounds__(kThreads, 2) gemv_pair_kernel(const __grid_constant__ PairArguments both) {
  const int block = blockIdx.x;
  if (block < both.narrow.blocks) {
    multiply_share<T, DenseWeights<T>, kNormed>(both.narrow, {block, 0, both.narrow.rows});
  } else {
    multiply_share<T, Weights, kNormed>(both.wide, {block - both.narrow.blocks, 0, both.wide.rows});
  }
}

/// `other_blocks` take places on the GPU too.
template <typename Weights>
Arguments plan(const GpuLimits& limits, const Rows& input, const Norm* norm, const PackedMatrix& matrix,
               const Epilogue& epilogue, int other_blocks = 0) {
  Arguments arguments{.matrix = matrix, .epilogue = epilogue, .input = input.data, .rows = input.count};
  const bool is_normed = norm != nullptr;
  if (is_normed) {
    arguments.norm_weight = values_of(norm->weight.get());
    arguments.norm_epsilon = norm->epsilon;
  }
  const int rows = std::min(input.count, kMostGemvRows);
  const int staged_inputs = is_normed ? round_up(matrix.inputs, Weights::kInputs) : Weights::kInputs;
  arguments.input_pitch = staged_inputs * 2 + kRowPadding;
  const int input_bytes = rows * arguments.input_pitch;
  arguments.slot_bytes = round_up(Weights::bytes(matrix) + (is_normed ? 0 : input_bytes), 128);
  const int fixed_bytes = warp_sums_bytes(rows) + (is_normed ? input_bytes : 0);
  const int stage_bytes = kWarps * arguments.slot_bytes;

  // Half of a multiprocessor is left for the next kernel to start in. Blocks start wherever there is room, so if there
  // are no more than multiprocessors, they take just over half. Two would otherwise share one, and end long after the
  // rest.
  constexpr int kLeastStep = 128;
  const bool spreads =
      limits.hopper && matrix.panels() <= limits.multiprocessors && other_blocks == 0 && !is_narrow(matrix);
  const int half = limits.shared_bytes_each(2) + (spreads ? kLeastStep : -kLeastStep);
  const int budget = limits.hopper ? half : limits.block_shared_bytes;
  arguments.stages = std::min((budget - fixed_bytes) / stage_bytes, kMaxCopyStages);
  // More would delay the input, and with more rows even this does.
  constexpr int kPrefetchBytes = 4096;
  if (limits.hopper && arguments.rows <= 4) arguments.prefetches = ceil_div(kPrefetchBytes, Weights::bytes(matrix));
  arguments.shared_bytes = spreads ? half : fixed_bytes + arguments.stages * stage_bytes;
  // A second wave of blocks would start with empty rings.
  const int sharers = arguments.shared_bytes <= limits.shared_bytes_each(2) ? 2 : 1;
  arguments.blocks = std::clamp(sharers * limits.multiprocessors - other_blocks, 1, matrix.panels());
  return arguments;
}

/// As with_weights, for so many rows.
template <typename Function>
void with_weights_for(int rows, const PackedMatrix& matrix, Function function) {
  if (matrix.fp4 && rows == 1) {
    with_type(matrix.compute_type, [&]<typename T>(T type) { function(type, Fp4RowWeights<T>{}); });
  } else {
    with_weights(matrix, function);
  }
}

}  // namespace

bool gemv_can_normalize(const Rows& input, const Norm& norm) {
  if (input.count > 4 || norm.bias != nullptr) return false;
  return input.width <= kThreads * kHeldQuads * (input.count <= 2 ? 2 : 1);
}

void gemv(Launcher& launcher, const Rows& input, const Norm* norm, const PackedMatrix& matrix, const Epilogue& epilogue,
          std::span<const std::byte> lookahead) {
  with_weights_for(input.count, matrix, [&]<typename T, typename Weights>(T, Weights) {
    Arguments arguments = plan<Weights>(launcher.limits(), input, norm, matrix, epilogue);
    arguments.lookahead = lookahead.data();
    arguments.lookahead_bytes = static_cast<int>(lookahead.size()) / (arguments.blocks * kWarps) / 128 * 128;
    launcher.launch(norm != nullptr ? gemv_kernel<T, Weights, true> : gemv_kernel<T, Weights, false>,
                    {dim3(arguments.blocks, ceil_div(input.count, kMostGemvRows)), kThreads, arguments.shared_bytes},
                    arguments);
  });
}

void gemv_pair(Launcher& launcher, const Rows& input, const Norm* norm, const PackedMatrix& wide,
               const Epilogue& to_wide, const PackedMatrix& narrow, const Epilogue& to_narrow) {
  with_weights_for(input.count, wide, [&]<typename T, typename Weights>(T, Weights) {
    PairArguments both;
    both.narrow = plan<DenseWeights<T>>(launcher.limits(), input, norm, narrow, to_narrow);
    both.wide = plan<Weights>(launcher.limits(), input, norm, wide, to_wide, both.narrow.blocks);
    launcher.launch(norm != nullptr ? gemv_pair_kernel<T, Weights, true> : gemv_pair_kernel<T, Weights, false>,
                    {dim3(both.narrow.blocks + both.wide.blocks), kThreads,
                     std::max(both.narrow.shared_bytes, both.wide.shared_bytes)},
                    both);
  });
}

}  // namespace tailrace::cuda
