// The experts' GEMV, in two launches that each read the routing from the scores for themselves.
//
// In the first, a block takes some panels of one pair's gate and up projection. In the second it takes some panels of
// all of one row's down projections, as if they were one matrix. Either way its warps share the pieces of a panel, each
// feeding a ring of its own, and their sums meet in shared memory in a fixed order.
#include <algorithm>

#include "cuda/experts/formats.cuh"
#include "cuda/experts/routing.cuh"

namespace tailrace::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpLanes;
/// Three blocks of the first kernel leave a multiprocessor room for one of the second.
constexpr int kMostSharers = 4;

struct Arguments {
  Mixture mixture;
  MatrixBank bank;
  int stages;
  int slot_bytes;
};

/// An expert that a block multiplies by.
struct Pick {
  int expert;
  int pair;
  float weight;
};

struct Ledger {
  /// For two panels in turn.
  float4 sums[2][kWarps][kPanelQuads];
  Pick picks[kMaxChosenExperts];
  int pick_count;
};

/// For the first warp: lists those of the row's choices that are `wanted` and held.
__device__ __forceinline__ void list_picks(const Mixture& mixture, int row, bool wanted, Ledger& ledger) {
  const int lane = lane_index();
  const ExpertChoice choice = choose_experts(mixture, row);
  const unsigned picked = __ballot_sync(kAllLanes, wanted && choice.expert >= 0);
  if ((picked >> lane & 1) != 0) {
    ledger.picks[__popc(picked & ((1U << lane) - 1))] = {choice.expert, row * mixture.routing.taken() + lane,
                                                         choice.weight};
  }
  if (lane == 0) ledger.pick_count = __popc(picked);
}

/// A warp's place among the pieces of its block's panels.
struct Cursor {
  int panel;
  int pick;
  int piece;

  __device__ void skip(int count, int pieces) {
#pragma unroll 1
    for (piece += count; piece >= pieces; piece -= pieces) ++pick;
  }
};

/// Shared memory holds the warps' rings. For the gate the normed row follows them; with kDown, each slot holds its
/// piece of the input after its weights.
template <typename T, typename Weights, bool kDown>
__global__ void __launch_bounds__(kThreads, kMostSharers - std::is_same_v<Weights, SmallGroupWeights<T>>)
    experts_kernel(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(128) std::byte shared[];
  __shared__ Ledger ledger;
  const Mixture& mixture = arguments.mixture;
  const PackedMatrix& matrix = arguments.bank.first;
  const int warp = warp_index();
  const int lane = lane_index();
  const int row = kDown ? blockIdx.y : blockIdx.y / mixture.routing.taken();
  const int panels = matrix.panels();
  const int pieces = ceil_div(matrix.inputs, Weights::kInputs);
  const int ring_bytes = arguments.stages * arguments.slot_bytes;
  const uint32_t ring = shared_address(shared) + warp * ring_bytes;
  std::byte* normed = shared + kWarps * ring_bytes;

  // The second kernel may start only once the scores exist, and so can fetch its weights while the first still runs.
  if (!kDown) wait_for_inputs();
  let_next_kernel_start();
  if (warp == 0) {
    list_picks(mixture, row, kDown || lane == blockIdx.y % mixture.routing.taken(), ledger);
  } else if (!kDown) {
    normalize_row<T, kWarps>(mixture, row, reinterpret_cast<uint2*>(normed), pieces * Weights::kInputs / 4);
  }
  __syncthreads();
  const int picks = ledger.pick_count;
  if (!kDown && picks == 0) return;

  Cursor start{static_cast<int>(blockIdx.x), 0, 0};
  start.skip(warp, pieces);
  if (start.pick >= picks) start.panel = panels;
  const auto advance = [&](Cursor& at) {
    at.skip(kWarps, pieces);
    if (at.pick >= picks) at = {at.panel + static_cast<int>(gridDim.x), start.pick, start.piece};
  };
  const auto fetch_weights = [&](uint32_t slot, const Cursor& at) {
    const size_t offset = ledger.picks[at.pick].expert * arguments.bank.stride + at.piece * Weights::stride(matrix);
    Weights::fetch(slot, matrix, Weights::locate(matrix, at.panel) + offset, at.piece);
  };
  const auto fetch_input = [&](uint32_t slot, const Cursor& at) {
    const int input = at.piece * Weights::kInputs + lane * kVectorValues;
    const bool present = input < matrix.inputs;
    if (lane >= Weights::kInputs / kVectorValues) return;
    copy_async_or_zero(slot + Weights::bytes(matrix) + lane * 16,
                       element_at<T>(mixture.scratch.gated, ledger.picks[at.pick].pair, present ? input : 0), present);
  };

  Cursor ahead = start;
#pragma unroll 1
  for (uint32_t slot = ring; slot < ring + ring_bytes; slot += arguments.slot_bytes, advance(ahead)) {
    if (ahead.panel < panels) fetch_weights(slot, ahead);
    if (!kDown) commit_copies();
  }
  if constexpr (kDown) {
    wait_for_inputs();
    ahead = start;
#pragma unroll 1
    for (uint32_t slot = ring; slot < ring + ring_bytes; slot += arguments.slot_bytes, advance(ahead)) {
      if (ahead.panel < panels) fetch_input(slot, ahead);
      commit_copies();
    }
  }

  uint32_t slot = ring;
  int turn = 0;
  for (int panel = blockIdx.x; panel < panels; panel += gridDim.x, turn ^= 1) {
    const int output = panel * kPanelOutputs + threadIdx.x * 4;
    const bool stores = threadIdx.x < kPanelQuads && output < matrix.outputs;
    float4 total = kDown && stores ? first_term(mixture, row, output) : float4{};
    if (stores && matrix.bias != nullptr) {
      for (int pick = 0; pick < picks; ++pick) {
        total = total + bias_quad(arguments.bank, ledger.picks[pick].expert, output) *
                            (kDown ? ledger.picks[pick].weight : 1.0F);
      }
    }

    float4 own{};
#pragma unroll 1
    for (Cursor at = start; at.pick < picks; at.skip(kWarps, pieces)) {
      const OutputScales<Weights> scales(matrix, panel, ledger.picks[at.pick].expert * arguments.bank.stride);
      wait_for_copies(arguments.stages - 1);
      __syncwarp();
      const uint32_t input =
          kDown ? slot + Weights::bytes(matrix) : shared_address(normed) + at.piece * Weights::kInputs * 2;
      // Every column of the MMA's result is the one row.
      PanelSums<8> sums = {};
      Weights::multiply(sums, slot, matrix, input + Weights::input_vector(lane / 8) * 16);
      own = own + scales.of(lane_quad<8>(sums, 0)) * (kDown ? ledger.picks[at.pick].weight : 1.0F);
      __syncwarp();
      if (ahead.panel < panels) {
        fetch_weights(slot, ahead);
        if (kDown) fetch_input(slot, ahead);
        advance(ahead);
      }
      commit_copies();
      slot += arguments.slot_bytes;
      if (slot == ring + ring_bytes) slot = ring;
    }

    if (lane % 4 == 0) ledger.sums[turn][warp][lane / 4] = own;
    __syncthreads();
    if (!stores) continue;
#pragma unroll
    for (int other = 0; other < kWarps; ++other) total = total + ledger.sums[turn][other][threadIdx.x];
    if constexpr (kDown) {
      *reinterpret_cast<float4*>(element_at<float>(mixture.residual, row, output)) = total;
    } else {
      const float2 gated = gate(arguments.bank.curve, total);
      *reinterpret_cast<uint32_t*>(element_at<T>(mixture.scratch.gated, blockIdx.y, output / 2)) =
          pack_pair<T>(gated.x, gated.y);
    }
  }
}

template <bool kDown>
void launch(Launcher& launcher, const Mixture& mixture, const MatrixBank& bank) {
  with_weights(bank.first, [&]<typename T, typename Weights>(T, Weights) {
    const GpuLimits& limits = launcher.limits();
    const int panels = bank.first.panels();
    const int pieces = ceil_div(bank.first.inputs, Weights::kInputs);
    const int lines = kDown ? mixture.residual.count : mixture.pairs();
    const int slot_bytes = round_up(Weights::bytes(bank.first) + (kDown ? Weights::kInputs * 2 : 0), 128);
    const int normed_bytes = kDown ? 0 : pieces * Weights::kInputs * 2;
    const int fixed_bytes = normed_bytes + round_up(static_cast<int>(sizeof(Ledger)), 1024);

    // As many blocks as can run at once, each with as many panels as the next, and the deepest rings that fit.
    int sharers = kMostSharers - 1;
    while (sharers > 1 && fixed_bytes + kWarps * slot_bytes > limits.shared_bytes_each(sharers)) --sharers;
    const int turns = ceil_div(panels, std::max(1, sharers * limits.multiprocessors / lines));
    const int columns = ceil_div(panels, turns);
    sharers = std::min(sharers, ceil_div(columns * lines, limits.multiprocessors));
    const int budget = limits.shared_bytes_each(sharers + (limits.hopper ? 1 : 0)) - fixed_bytes;
    const int warp_pieces = turns * ceil_div(pieces * (kDown ? mixture.routing.taken() : 1), kWarps);
    const int stages = std::clamp(budget / (kWarps * slot_bytes), 1, std::min(kMaxCopyStages, warp_pieces));
    launcher.launch(experts_kernel<T, Weights, kDown>,
                    {dim3(columns, lines), kThreads, stages * kWarps * slot_bytes + normed_bytes},
                    {mixture, bank, stages, slot_bytes});
  });
}

}  // namespace

void mix_by_gemv(Launcher& launcher, const Mixture& mixture, const MatrixBank& gate_ups, const MatrixBank& downs) {
  launch<false>(launcher, mixture, gate_ups);
  launch<true>(launcher, mixture, downs);
}

}  // namespace tailrace::cuda
