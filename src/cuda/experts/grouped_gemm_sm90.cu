// Grouped GEMMs by wgmma. Each consumer warp unpacks one panel into registers, and multiplies it by the least height
// that covers the tile's rows. Persistent blocks claim tiles as they need them, and go on from the gate and up
// projections to the down projections without waiting for each other.
#include <algorithm>
#include <span>

#include "cuda/experts/feeding_sm90.cuh"
#include "cuda/wgmma.cuh"

namespace tailrace::cuda {
namespace grouped {
namespace {

constexpr int kLeastStages = 3;
constexpr int kShortRows = 16;
constexpr int kThreads = kTilePanels * kWarpLanes + kWarpgroupThreads;

/// FP4's scales take the registers that the tallest tiles need.
template <typename Weights>
constexpr int kTallest = kScalesOutputs<Weights> ? 128 : kMostTileRows;

constexpr int next_height(int rows) { return rows + (rows == 64 ? 32 : 16); }

template <typename T, typename Weights>
__device__ __forceinline__ auto panel_reader(const Pipeline& pipe, const PackedMatrix& matrix, int warp) {
  constexpr int kQuadsBytes = kPanelQuads * kBoxRowBytes;
  if constexpr (kIsChunked<Weights>) {
    return PieceReader<T, Weights>(pipe.weights + warp * Weights::bytes(matrix), matrix.group_shift());
  } else {
    return DensePieceReader<T, kTilePanels * kQuadsBytes>(pipe.weights + warp * kQuadsBytes, 0);
  }
}

/// By mma.sync, since a wgmma spends longer on taking its weights from registers than on so few rows.
template <typename T, typename Weights>
__device__ __forceinline__ void multiply_short_tile(const Arguments& arguments, Pipeline& pipe,
                                                    const PackedMatrix& matrix, int warp,
                                                    PanelSums<kTallest<Weights>>& all_sums) {
  constexpr int kSteps = Weights::kInputs / kStepInputs;
  auto reader = panel_reader<T, Weights>(pipe, matrix, warp);
  StageRing& ring = pipe.stages;
  PanelSums<kShortRows> sums = {};
#pragma unroll 1
  for (int done = 0; done < matrix.inputs; done += Weights::kInputs, ring.advance()) {
    ring.wait_until_full();
    const uint32_t input = pipe.inputs + ring.stage() * arguments.input_bytes;
    decltype(reader.load(0)) words[kSteps];
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      words[step] = reader.load(step, ring.stage() * kTilePanels * arguments.piece_bytes);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      StepOperands operands;
      reader.template unpack<true>(step, words[step], operands);
#pragma unroll
      for (int column = step * kStepInputs; column < (step + 1) * kStepInputs; column += 16) {
        mma_accumulate<T, kShortRows, kBoxRowBytes>(sums, operands, column / 16 % 2,
                                                    input + column / kBoxColumns * arguments.tile_rows * kBoxRowBytes,
                                                    column % kBoxColumns / kVectorValues);
      }
    }
    __syncwarp();
    ring.release(ring.stage());
  }
#pragma unroll
  for (int index = 0; index < kShortRows; ++index) {
    all_sums[index / 4 % 2][index / 8][index % 4] = sums[index / 4 % 2][index / 8][index % 4];
  }
}

template <typename T, typename Weights, int kRows>
__device__ __forceinline__ void multiply_tile(const Arguments& arguments, Pipeline& pipe, const GroupedGemm& gemm,
                                              int rows, int warp, PanelSums<kTallest<Weights>>& all_sums) {
  if constexpr (kRows < kTallest<Weights>) {
    if (rows > kRows) return multiply_tile<T, Weights, next_height(kRows)>(arguments, pipe, gemm, rows, warp, all_sums);
  }
  constexpr int kSteps = Weights::kInputs / kStepInputs;
  const auto sums = [&](int part) -> auto& { return reinterpret_cast<float(&)[kRows / 8][4]>(all_sums[part]); };
  const PackedMatrix& matrix = gemm.bank.first;
  StageRing& ring = pipe.stages;
  auto reader = panel_reader<T, Weights>(pipe, matrix, warp);
  const uint32_t weight_bytes = kTilePanels * arguments.piece_bytes;
  const uint64_t first_input = describe_operand(pipe.inputs);
  const auto load = [&](int step) { return reader.load(step, ring.stage() * weight_bytes); };
  const auto wait_for_stage = [&] {
    ring.wait_until_full();
    // wgmma reads through the async proxy, and cp.async wrote through the generic one.
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  };
  // Nothing else covers the wait for a step's words in a short tile, and a tall one has no registers to spare.
  constexpr bool kLoadsEarly = kRows <= 64 && kIsChunked<Weights>;
  StepOperands operands[2];
  wait_for_stage();
  reader.template unpack<true>(0, load(0), operands[0]);
  int left = ceil_div(matrix.inputs, Weights::kInputs);
#pragma unroll 1
  do {
    const int stage = ring.stage();
    const uint64_t input = first_input + stage * (arguments.input_bytes / 16U);
    pin(all_sums);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int next = (step + 1) % kSteps;
      decltype(load(0)) words;
      if (kLoadsEarly && next > 0) words = load(next);
      pin(operands[step % 2]);
      begin_wgmma();
#pragma unroll
      for (int column = step * kStepInputs; column < (step + 1) * kStepInputs; column += 16) {
        const uint64_t part =
            input + (column / kBoxColumns * arguments.tile_rows * kBoxRowBytes + column % kBoxColumns * 2) / 16U;
        multiply_add_async<T>(sums(0), operands[step % 2][0][column / 16 % 2], part);
        multiply_add_async<T>(sums(1), operands[step % 2][1][column / 16 % 2], part);
      }
      commit_wgmma();
      if (next == 0) {
        ring.advance();
        // After the last piece it unpacks what nothing uses, which is cheaper than a branch.
        if (left > 1) wait_for_stage();
        if (kLoadsEarly) words = load(0);
      }
      if (step > 0) wait_for_wgmma<1>();
      if (!kLoadsEarly) words = load(next);
      reader.template unpack<true>(next, words, operands[next % 2]);
    }
    pin(operands[0]);
    // If any were pending from one piece to the next, ptxas would serialise those of a kernel with several heights.
    wait_for_wgmma<0>();
    pin(all_sums);
    ring.release(stage);
  } while (--left > 0);
}

template <typename T, typename Weights>
__device__ __forceinline__ void consume(const Arguments& arguments, Pipeline& pipe, int warp) {
  for (;; pipe.slots.advance(), pipe.stores.advance()) {
    const TileSlot& tile = pipe.next_tile();
    // Broadcast, so that the compiler knows that they are the same in every lane.
    const int rows = __shfl_sync(kAllLanes, tile.rows, 0);
    if (rows == 0) break;
    const GroupedGemm& gemm = arguments.gemms[__shfl_sync(kAllLanes, tile.gemm, 0)];
    const PackedMatrix& matrix = gemm.bank.first;
    if (__shfl_sync(kAllLanes, tile.first_panel, 0) + warp / kWarpgroupWarps * kWarpgroupWarps < matrix.panels()) {
      prefetch_output_terms(gemm.bank, tile.expert, tile.first_panel + warp);
      PanelSums<kTallest<Weights>> sums = {};
      // It goes by the expert's rows, since which of them are in its last tile varies from run to run.
      if (__shfl_sync(kAllLanes, pipe.board.counts[tile.expert], 0) > arguments.most_synchronous_rows) {
        multiply_tile<T, Weights, 32>(arguments, pipe, gemm, rows, warp, sums);
      } else {
        multiply_short_tile<T, Weights>(arguments, pipe, matrix, warp, sums);
      }
      store_pairs<T, Weights, kTallest<Weights>>(gemm, {tile.pairs, rows, tile.expert, tile.first_panel}, warp, sums);
    } else {
#pragma unroll 1
      for (int done = 0; done < matrix.inputs; done += Weights::kInputs, pipe.stages.advance()) {
        pipe.stages.wait_until_full();
        __syncwarp();
        pipe.stages.release(pipe.stages.stage());
      }
    }
    __syncwarp();
    if (lane_index() == 0) pipe.stores.expect(0);
  }
}

template <typename T, typename Weights>
__global__ void __launch_bounds__(kThreads, 1) groups_kernel(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) std::byte shared[];
  Pipeline pipe(arguments, shared);
  const int warp = warp_index();
  let_next_kernel_start();
  if (threadIdx.x == 0) {
    pipe.stages.initialize(kTilePanels, kGatherThreads + 1);
    pipe.slots.initialize(1);
    pipe.stores.initialize(1, kTilePanels);
  }
  if (warp == kTilePanels && lane_index() < arguments.gemm_count) prefetch_map(arguments.weights[lane_index()]);
  wait_for_inputs();
  const int claim = warp == kTilePanels ? claim_tile(arguments) : 0;
  for (int expert = threadIdx.x; expert < arguments.counts.width; expert += kThreads) {
    pipe.board.counts[expert] = *element_at<int>(arguments.counts, 0, expert);
  }
  __syncthreads();

  if (warp < kTilePanels) {
    take_registers<232>();
    consume<T, Weights>(arguments, pipe, warp);
  } else {
    give_up_registers<40>();
    if (warp == kTilePanels) {
      schedule<Weights>(arguments, pipe, claim);
    } else if (warp == kTilePanels + 1) {
      announce_tiles(arguments, pipe);
    } else {
      gather_rows<Weights>(arguments, pipe, threadIdx.x % kGatherThreads);
    }
    commit_copies();
    wait_for_copies<0>();
  }
}

/// Shorter tiles leave room for more stages.
int choose_tile_rows(const Mixture& mixture) {
  const int usual_rows = mixture.residual.count * mixture.routing.chosen / mixture.routing.experts;
  return usual_rows <= 32 ? 64 : usual_rows <= 64 ? 96 : kMostTileRows;
}

/// The GEMMs have one format. `turn` tells the launches of one `mix` apart.
void launch(Launcher& launcher, TensorMaps& maps, const Mixture& mixture, std::span<const GroupedGemm> gemms,
            int turn) {
  const GpuLimits& limits = launcher.limits();
  with_weights(gemms.front().bank.first, [&]<typename T, typename Weights>(T, Weights) {
    const auto describe = [&](const MatrixBank& bank) {
      return maps.describe_bank(bank.first, mixture.held, bank.stride, kTilePanels);
    };
    Arguments arguments{.weights = {describe(gemms.front().bank), describe(gemms.back().bank)},
                        .gemms = {gemms.front(), gemms.back()},
                        .gemm_count = static_cast<int>(gemms.size()),
                        .members = mixture.scratch.members,
                        .counts = mixture.counts(),
                        .claimed = mixture.progress() + turn,
                        .stored = mixture.progress() + ExpertScratch::kGemms,
                        .tile_rows = std::min(choose_tile_rows(mixture), kTallest<Weights>)};
    arguments.most_synchronous_rows = mixture.batch_invariant ? 0 : kShortRows;
    arguments.piece_bytes = std::max(Weights::bytes(gemms.front().bank.first), Weights::bytes(gemms.back().bank.first));
    const auto board_bytes = static_cast<int>(offsetof(Board, counts) + sizeof(int) * mixture.held);
    const int room = limits.block_shared_bytes - board_bytes;
    for (;; arguments.tile_rows -= 32) {
      arguments.input_bytes = arguments.tile_rows * Weights::kInputs * 2;
      arguments.stages = std::min(room / arguments.stage_bytes(), StageRing::kMaxStages);
      if (arguments.stages >= kLeastStages) break;
    }
    launcher.launch(groups_kernel<T, Weights>,
                    {dim3(limits.multiprocessors), kThreads, arguments.stages * arguments.stage_bytes() + board_bytes},
                    arguments);
  });
}

}  // namespace
}  // namespace grouped

void grouped_gemm_sm90(Launcher& launcher, TensorMaps& maps, const Mixture& mixture, const GroupedGemm& gemm) {
  grouped::launch(launcher, maps, mixture, {&gemm, 1}, gemm.bank.first.gated ? 0 : 1);
}

bool both_grouped_gemms_sm90(Launcher& launcher, TensorMaps& maps, const Mixture& mixture,
                             const std::array<GroupedGemm, 2>& gemms) {
  bool are_alike = false;
  with_weights(gemms[0].bank.first, [&]<typename First>(auto, First) {
    with_weights(gemms[1].bank.first,
                 [&]<typename Second>(auto, Second) { are_alike = std::is_same_v<First, Second>; });
  });
  if (are_alike) grouped::launch(launcher, maps, mixture, gemms, 0);
  return are_alike;
}

}  // namespace tailrace::cuda
