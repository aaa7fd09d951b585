// The experts' GEMV, in two launches that each read the routing from the scores for themselves.
//
// In the first, a block takes some panels of one pair's gate and up projection. In the second, a block or a cluster
// takes some panels of all of one row's down projections. Either way a warp stays with one expert, shares the pieces of
// a panel with others, and feeds a ring of its own. The warps' sums meet in shared memory in a fixed order.
#include <algorithm>

#include "cuda/experts/formats.cuh"
#include "cuda/experts/routing.cuh"

namespace tailrace::cuda {
namespace {

constexpr int kGateWarps = 8;
constexpr int kMostWarps = kMostGemvChoices;
constexpr int kMostStages = 3;
constexpr int kMostGateRingBytes = 72 * 1024;
constexpr int kMostSplits = 4;

struct Arguments {
  Mixture mixture;
  MatrixBank bank;
  int panels;
  int pieces;
  int panel_bytes;
  /// The warps that share an expert's panel.
  int sharers;
  /// The blocks of a cluster, which share the experts of a panel.
  int splits;
  /// From one of a block's panels to the next.
  int panel_step;
  int stages;
  int slot_bytes;
};

struct Ledger {
  /// For two panels in turn.
  float4 sums[2][kMostWarps][kPanelQuads];
  float4 of_splits[kMostSplits][kPanelQuads];
  /// By the place of the choice.
  int experts[kWarpLanes];
  float weights[kWarpLanes];
};

// Only Hopper has clusters.

__device__ __forceinline__ void arrive_in_cluster() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive;" ::: "memory");
#endif
}

__device__ __forceinline__ void wait_in_cluster() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.wait;" ::: "memory");
#endif
}

__device__ __forceinline__ void store_in_first_block([[maybe_unused]] float4* place, [[maybe_unused]] float4 value) {
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "{ .reg .b32 theirs; mapa.shared::cluster.u32 theirs, %0, 0; st.shared::cluster.v4.f32 [theirs], {%1, %2, %3, "
      "%4}; }" ::"r"(shared_address(place)),
      "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w)
      : "memory");
#endif
}

/// Walks a warp's pieces of one expert.
template <typename Weights>
class Cursor {
 public:
  /// With no expert there are no pieces.
  __device__ Cursor(const Arguments& arguments, int expert, int panel, int first_piece)
      : arguments_(arguments),
        start_(Weights::locate(arguments.bank.first, panel) + expert * arguments.bank.stride),
        panel_(expert >= 0 ? panel : arguments.panels),
        first_piece_(first_piece),
        piece_(first_piece) {}

  __device__ bool done() const { return panel_ >= arguments_.panels; }
  __device__ int piece() const { return piece_; }

  __device__ __forceinline__ void fetch(uint32_t slot) const {
    const PackedMatrix& matrix = arguments_.bank.first;
    Weights::fetch(slot, matrix, start_ + piece_ * Weights::stride(matrix), piece_);
  }

  __device__ __forceinline__ void advance() {
    piece_ += arguments_.sharers;
    if (piece_ < arguments_.pieces) return;
    piece_ = first_piece_;
    panel_ += arguments_.panel_step;
    start_ += static_cast<int64_t>(arguments_.panel_step) * arguments_.panel_bytes;
  }

 private:
  const Arguments& arguments_;
  const std::byte* start_;
  int panel_;
  int first_piece_;
  int piece_;
};

/// Shared memory holds the warps' rings. For the gate the normed row follows them; with kDown, each slot holds its
/// piece of the input after its weights.
template <typename T, typename Weights, bool kDown>
__global__ void __launch_bounds__((kDown ? kMostWarps : kGateWarps) * kWarpLanes, kDown ? 2 : 4)
    experts_kernel(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(128) std::byte shared[];
  __shared__ Ledger ledger;
  const Mixture& mixture = arguments.mixture;
  const Routing& routing = mixture.routing;
  const PackedMatrix& matrix = arguments.bank.first;
  const int warp = warp_index();
  const int lane = lane_index();
  const int warps = kDown ? blockDim.x / kWarpLanes : kGateWarps;
  const int row = blockIdx.z;
  const int split = kDown ? blockIdx.x : 0;
  const bool is_split = kDown && arguments.splits > 1;
  const int first_panel = kDown ? blockIdx.y : blockIdx.x;
  const int place = kDown ? (split * warps + warp) / arguments.sharers : blockIdx.y;
  const int first_piece = kDown ? (split * warps + warp) % arguments.sharers : warp;
  const int ring_bytes = arguments.stages * arguments.slot_bytes;
  const uint32_t ring = shared_address(shared) + warp * ring_bytes;
  std::byte* normed = shared + kGateWarps * ring_bytes;
  T* gated = element_at<T>(mixture.scratch.gated, row * routing.taken() + place, 0);
  // A shared expert's weights need not wait for the scores.
  const bool is_known = !kDown && place == routing.chosen;
  const auto wait_and_choose = [&] {
    // The second kernel may start only once the scores exist, and so can fetch its weights while the first still runs.
    if (!kDown) wait_for_inputs();
    let_next_kernel_start();
    if (is_split) arrive_in_cluster();
    if (warp > 0) {
      if (!kDown)
        normalize_row<T, kGateWarps>(mixture, row, reinterpret_cast<uint2*>(normed),
                                     arguments.pieces * Weights::kInputs / 4);
    } else if (!is_known) {
      const int expert = choose_experts(mixture, row, kDown ? routing.chosen : place + 1);
      ledger.experts[lane] = held_number(mixture, expert);
      if (kDown) ledger.weights[lane] = weigh_choice(mixture, row, expert);
    }
    __syncthreads();
  };
  const auto fetch_input = [&](uint32_t slot, int piece) {
    const int input = piece * Weights::kInputs + lane * kVectorValues;
    const bool present = input < matrix.inputs;
    if (lane >= Weights::kInputs / kVectorValues) return;
    copy_async_or_zero(slot + Weights::bytes(matrix) + lane * 16, gated + (present ? input : 0), present);
  };

  int expert = routing.experts;
  if (!is_known) {
    wait_and_choose();
    // A cluster may have more warps than it needs.
    expert = place < routing.taken() ? ledger.experts[place] : -1;
    if (!kDown && expert < 0) return;
  }
  if (first_piece >= arguments.pieces) expert = -1;
  const Cursor<Weights> start(arguments, expert, first_panel, first_piece);
  Cursor<Weights> ahead = start;
#pragma unroll 1
  for (uint32_t slot = ring; slot < ring + ring_bytes; slot += arguments.slot_bytes, ahead.advance()) {
    if (!ahead.done()) ahead.fetch(slot);
    if (!kDown) commit_copies();
  }
  if (is_known) wait_and_choose();
  // Only now may a block write to another's memory.
  if (is_split) wait_in_cluster();

  uint32_t slot = ring;
  int turn = 0;
  for (int panel = first_panel; panel < arguments.panels; panel += arguments.panel_step, turn ^= 1) {
    const OutputScales<Weights> scales(matrix, panel, max(expert, 0) * arguments.bank.stride);
    const float4 bias = expert >= 0 && first_piece == 0
                            ? bias_quad(arguments.bank, expert, panel * kPanelOutputs + lane / 4 * 4)
                            : float4{};
    if (kDown && panel == first_panel) {
      wait_for_inputs();
      Cursor<Weights> behind = start;
#pragma unroll 1
      for (uint32_t each = ring; each < ring + ring_bytes; each += arguments.slot_bytes, behind.advance()) {
        if (!behind.done()) fetch_input(each, behind.piece());
        commit_copies();
      }
    }
    const int output = panel * kPanelOutputs + threadIdx.x * 4;
    const bool stores = threadIdx.x < kPanelQuads && output < matrix.outputs;
    float4 total = kDown && stores && split == 0 ? first_term(mixture, row, output) : float4{};

    // Every column of the MMA's result is the one row.
    PanelSums<8> sums = {};
#pragma unroll 1
    for (int piece = expert >= 0 ? first_piece : arguments.pieces; piece < arguments.pieces;
         piece += arguments.sharers) {
      wait_for_copies(arguments.stages - 1);
      __syncwarp();
      const uint32_t input =
          kDown ? slot + Weights::bytes(matrix) : shared_address(normed) + piece * Weights::kInputs * 2;
      Weights::multiply(sums, slot, matrix, input + Weights::input_vector(lane / 8) * 16);
      __syncwarp();
      if (!ahead.done()) {
        ahead.fetch(slot);
        if (kDown) fetch_input(slot, ahead.piece());
        ahead.advance();
      }
      commit_copies();
      slot += arguments.slot_bytes;
      if (slot == ring + ring_bytes) slot = ring;
    }

    const float4 own = (scales.of(lane_quad<8>(sums, 0)) + bias) * (kDown ? ledger.weights[place % kWarpLanes] : 1.0F);
    if (lane % 4 == 0) ledger.sums[turn][warp][lane / 4] = expert >= 0 ? own : float4{};
    __syncthreads();
    if (stores) {
#pragma unroll 4
      for (int other = 0; other < warps; ++other) total = total + ledger.sums[turn][other][threadIdx.x];
    }
    if (is_split) {
      if (stores && split > 0) store_in_first_block(&ledger.of_splits[split][threadIdx.x], total);
      arrive_in_cluster();
      wait_in_cluster();
      if (split > 0) return;
      for (int other = 1; stores && other < arguments.splits; ++other)
        total = total + ledger.of_splits[other][threadIdx.x];
    }
    if (!stores) continue;
    if constexpr (kDown) {
      *reinterpret_cast<float4*>(element_at<float>(mixture.residual, row, output)) = total;
    } else {
      const float2 values = gate(arguments.bank.curve, total);
      *reinterpret_cast<uint32_t*>(gated + output / 2) = pack_pair<T>(values.x, values.y);
    }
  }
}

template <bool kDown>
void launch(Launcher& launcher, const Mixture& mixture, const MatrixBank& bank) {
  with_weights(bank.first, [&]<typename T, typename Weights>(T, Weights) {
    const GpuLimits& limits = launcher.limits();
    const int rows = mixture.residual.count;
    const int taken = mixture.routing.taken();
    const int panels = bank.first.panels();
    const int pieces = ceil_div(bank.first.inputs, Weights::kInputs);
    const int slot_bytes = round_up(Weights::bytes(bank.first) + (kDown ? Weights::kInputs * 2 : 0), 128);
    const int normed_bytes = kDown ? 0 : pieces * Weights::kInputs * 2;
    const int fixed_bytes = normed_bytes + round_up(static_cast<int>(sizeof(Ledger)) + 64, 128);
    // A single row has too few panels of down projections to fill the GPU.
    const int splits = kDown && rows == 1 && limits.hopper ? kMostSplits : 1;
    const int most_sharers = splits > 1 ? std::min(ceil_div(pieces, kMostStages), splits * kGateWarps / taken)
                                        : std::min(pieces, kMostWarps / taken);
    const int sharers = kDown ? most_sharers : kGateWarps;
    const int warps = kDown ? ceil_div(taken * sharers, splits) : kGateWarps;
    const int lines = rows * (kDown ? 1 : taken);

    // As many blocks as can run at once, each with as many panels as the next. With one row, a multiprocessor keeps
    // room for the next kernel to start in.
    int blocks = kDown ? 2 : rows == 1 ? 3 : 4;
    while (blocks > 1 && fixed_bytes + warps * slot_bytes > limits.shared_bytes_each(blocks)) --blocks;
    const int turns = splits > 1 ? 1 : ceil_div(panels, std::max(1, blocks * limits.multiprocessors / lines));
    const int columns = ceil_div(panels, turns);
    blocks = std::min(blocks, ceil_div(splits * columns * lines, limits.multiprocessors));
    const int ring_bytes = std::min(limits.shared_bytes_each(blocks) - fixed_bytes,
                                    kDown ? limits.block_shared_bytes : kMostGateRingBytes);
    const int most_stages = blocks == 4 ? 1 : std::min(kMostStages, turns * ceil_div(pieces, sharers));
    const int stages = std::clamp(ring_bytes / (warps * slot_bytes), 1, most_stages);
    const int panel_bytes = static_cast<int>(bank.first.weight_bytes() / panels);
    launcher.launch(experts_kernel<T, Weights, kDown>,
                    {kDown ? dim3(splits, columns, rows) : dim3(columns, taken, rows), warps * kWarpLanes,
                     stages * warps * slot_bytes + normed_bytes, splits},
                    {mixture, bank, panels, pieces, panel_bytes, sharers, splits, columns, stages, slot_bytes});
  });
}

}  // namespace

void mix_by_gemv(Launcher& launcher, const Mixture& mixture, const MatrixBank& gate_ups, const MatrixBank& downs) {
  launch<false>(launcher, mixture, gate_ups);
  launch<true>(launcher, mixture, downs);
}

}  // namespace tailrace::cuda
