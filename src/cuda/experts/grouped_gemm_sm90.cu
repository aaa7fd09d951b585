// Grouped GEMM by wgmma. TMA cannot read rows through an index, so a warpgroup of producers fills the
// stages by cp.async. Each consumer warp unpacks one panel into registers, and multiplies it by the least height that
// covers the tile's rows. Persistent blocks walk the tiles, so the next tile loads while this one is stored.
#include <algorithm>

#include "cuda/experts/grouped_gemm.cuh"
#include "cuda/wgmma.cuh"

namespace tailrace::cuda {
namespace {

constexpr int kMostTileRows = 128;
constexpr int kTilePanels = 8;
constexpr int kThreads = kTilePanels * kWarpLanes + kWarpgroupThreads;

/// Shared memory holds every stage's input, then every stage's weights, then the barriers.
template <typename Weights>
struct Stages {
  __host__ __device__ explicit Stages(const GroupArguments& arguments, uint32_t shared = 0)
      : base(shared),
        count(arguments.stages),
        input_bytes(arguments.tile_rows * Weights::kInputs * 2),
        piece_bytes(Weights::bytes(arguments.gemm.bank.first)) {}

  int stage_bytes() const { return input_bytes + kTilePanels * piece_bytes; }
  __device__ uint32_t input(int stage) const { return base + stage * input_bytes; }
  __device__ uint32_t weights(int stage, int panel) const {
    return input(count) + (stage * kTilePanels + panel) * piece_bytes;
  }
  __device__ uint32_t barriers() const { return weights(count, 0); }

  uint32_t base;
  int count;
  int input_bytes;
  int piece_bytes;
};

/// For all the producers: the stage is full once their copies so far have landed.
__device__ __forceinline__ void hand_over(const StageRing& ring, int thread) {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(ring.full_barrier()) : "memory");
  asm volatile("bar.sync 1, %0;" ::"n"(kWarpgroupThreads) : "memory");
  if (thread == 0) ring.expect(0);
}

template <typename Weights>
__device__ __forceinline__ void produce(const GroupArguments& arguments, const Stages<Weights>& stages, StageRing ring,
                                        int warp) {
  constexpr int kRowVectors = Weights::kInputs / kVectorValues;
  constexpr int kTurnRows = kWarpgroupThreads / kRowVectors;
  constexpr int kWarpRows = kTurnRows / kWarpgroupWarps;
  const GroupedGemm& gemm = arguments.gemm;
  const PackedMatrix& matrix = gemm.bank.first;
  const int thread = threadIdx.x % kWarpgroupThreads;
  const int own_row = thread / kRowVectors;
  const int pieces = ceil_div(matrix.inputs, Weights::kInputs);
  TileFinder finder;
  GroupTile tile;
  for (int index = blockIdx.x; finder.find(arguments, index, tile); index += gridDim.x) {
    // The warp's rows of all the iterations number 32, so each lane looks up one.
    const int looked_up = lane_index() / kWarpRows * kTurnRows + warp * kWarpRows + lane_index() % kWarpRows;
    const int input_row = looked_up < tile.rows ? tile.pairs[looked_up] / gemm.sharers : -1;
#pragma unroll 1
    for (int piece = 0; piece < pieces; ++piece, ring.advance()) {
      ring.wait_until_empty();
      const size_t offset = tile.expert * gemm.bank.stride + piece * Weights::stride(matrix);
#pragma unroll 1
      for (int panel = warp; panel < min(kTilePanels, matrix.panels() - tile.first_panel); panel += kWarpgroupWarps) {
        Weights::fetch(stages.weights(ring.stage(), panel), matrix,
                       Weights::locate(matrix, tile.first_panel + panel) + offset, piece);
      }
      // Rows and panels past the last keep what they held, which reaches no stored sum.
      const int input = piece * Weights::kInputs + thread % kRowVectors * kVectorValues;
      const bool present = input < matrix.inputs;
      const uint16_t* source = element_at<uint16_t>(gemm.input, 0, present ? input : 0);
      const uint32_t destination = stages.input(ring.stage()) + arguments.input_offset(own_row, thread % kRowVectors);
#pragma unroll 2
      for (int turn = 0; turn * kTurnRows < tile.rows; ++turn) {
        const int row = __shfl_sync(kAllLanes, input_row, turn * kWarpRows + own_row % kWarpRows);
        if (row >= 0) {
          copy_async_or_zero(destination + turn * kTurnRows * kBoxRowBytes,
                             source + static_cast<int64_t>(row) * matrix.inputs, present);
        }
      }
      __syncwarp();
      hand_over(ring, thread);
    }
  }
  commit_copies();
  wait_for_copies<0>();
}

template <typename T, int kRows, typename Weights>
__device__ __forceinline__ void multiply_tile(const GroupArguments& arguments, const Stages<Weights>& stages,
                                              StageRing& ring, int warp, PanelSums<kMostTileRows>& all_sums) {
  const PackedMatrix& matrix = arguments.gemm.bank.first;
  const auto sums = [&](int part) -> auto& { return reinterpret_cast<float(&)[kRows / 8][4]>(all_sums[part]); };
  int previous_stage = -1;
#pragma unroll 1
  for (int done = 0; done < matrix.inputs; done += Weights::kInputs, ring.advance()) {
    ring.wait_until_full();
    // wgmma reads through the async proxy, and cp.async wrote through the generic one.
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    PieceReader<T, Weights> reader(stages.weights(ring.stage(), warp), matrix.group_shift());
    const uint64_t input = describe_operand(stages.input(ring.stage()));
#pragma unroll
    for (int step = 0; step < Weights::kInputs / kStepInputs; ++step) {
      StepOperands operands;
      reader.template read<true>(step, operands);
      pin(operands);
      begin_wgmma();
#pragma unroll
      for (int column = step * kStepInputs; column < (step + 1) * kStepInputs; column += 16) {
        const uint64_t rows = input + (column / kBoxColumns * arguments.box_bytes() + column % kBoxColumns * 2) / 16U;
        multiply_add_async<T>(sums(0), operands[0][column / 16 % 2], rows);
        multiply_add_async<T>(sums(1), operands[1][column / 16 % 2], rows);
      }
      commit_wgmma();
      wait_for_wgmma<1>();
      if (step == 0 && previous_stage >= 0) ring.release(previous_stage);
    }
    previous_stage = ring.stage();
  }
  wait_for_wgmma<0>();
  pin(all_sums);
  ring.release(previous_stage);
}

template <typename T, typename Weights>
__global__ void __launch_bounds__(kThreads, 1) groups_kernel(const __grid_constant__ GroupArguments arguments) {
  extern __shared__ __align__(1024) std::byte shared[];
  const Stages<Weights> stages(arguments, shared_address(shared));
  StageRing ring(stages.barriers(), stages.count);
  const int warp = warp_index();
  let_next_kernel_start();
  if (threadIdx.x == 0) ring.initialize(kTilePanels);
  __syncthreads();
  wait_for_inputs();

  if (warp >= kTilePanels) {
    give_up_registers<40>();
    produce(arguments, stages, ring, warp - kTilePanels);
    return;
  }
  take_registers<232>();
  TileFinder finder;
  GroupTile tile;
  for (int index = blockIdx.x; finder.find(arguments, index, tile); index += gridDim.x) {
    const PairStore<kMostTileRows> results(tile);
    PanelSums<kMostTileRows> sums = {};
    pin(sums);
    // With a fourth height, or under CUDA 12.1 a third, ptxas runs out of registers and serialises the wgmmas.
    if (__CUDACC_VER_MAJOR__ >= 13 && tile.rows <= 32) {
      multiply_tile<T, 32>(arguments, stages, ring, warp, sums);
    } else if (tile.rows <= 64) {
      multiply_tile<T, 64>(arguments, stages, ring, warp, sums);
    } else {
      multiply_tile<T, kMostTileRows>(arguments, stages, ring, warp, sums);
    }
    const MatrixBank& bank = arguments.gemm.bank;
    OutputScales<Weights>(bank.first, tile.first_panel + warp, tile.expert * bank.stride).apply(sums);
    results.store<T>(arguments.gemm, tile.first_panel + warp, sums);
  }
}

}  // namespace

void grouped_gemm_sm90(Launcher& launcher, const Mixture& mixture, const GroupedGemm& gemm) {
  const GpuLimits& limits = launcher.limits();
  // Shorter tiles leave room for more stages.
  const bool is_short = mixture.pairs() <= mixture.routing.experts * kMostTileRows / 8;
  GroupArguments arguments = group_arguments(mixture, gemm, kMostTileRows / (is_short ? 2 : 1), kTilePanels);
  with_weights(gemm.bank.first, [&]<typename T, typename Weights>(T, Weights) {
    const int stage_bytes = Stages<Weights>(arguments).stage_bytes();
    arguments.stages =
        std::min((limits.block_shared_bytes - StageRing::kBarrierBytes) / stage_bytes, StageRing::kMaxStages);
    launcher.launch(groups_kernel<T, Weights>,
                    {dim3(std::min(most_tiles(mixture, arguments), limits.multiprocessors)), kThreads,
                     arguments.stages * stage_bytes + StageRing::kBarrierBytes},
                    arguments);
  });
}

}  // namespace tailrace::cuda
