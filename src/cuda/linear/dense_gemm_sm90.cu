// 16-bit and FP8 GEMMs by wgmma with a fused epilogue, which cuBLASLt would leave
// to a second pass. Weights are the A operand, so a tile can have any multiple of 16 rows. Blocks run in clusters of
// two on tiles of the same outputs, and each fetches half of the weights for both.
//
// A warpgroup takes four panels. Two share a tile of eight, which reads the least. Or they take tiles of four in turn,
// so that one has the tensor cores while the other stores.
#include <algorithm>

#include "cuda/linear/gemm_tiles.cuh"
#include "cuda/linear/panel_sums.cuh"
#include "cuda/wgmma.cuh"

namespace tailrace::cuda {
namespace {

constexpr int kConsumerWarps = 2 * kWarpgroupWarps;
constexpr int kHalfPanelBytes = kPanelOutputs / 2 * kBoxRowBytes;

/// A stage holds the first half of each panel's quads, then the second, then the input.
struct Arguments {
  CUtensorMap input;
  CUtensorMap weights;
  Epilogue epilogue;
  TileList tiles;
  Tiling tiling;
  int boxes;
  int stages;
  /// Whether the weights are older than the kernel before, and so can be fetched while it runs.
  bool has_old_weights;

  __host__ __device__ int half_weights_bytes() const { return tiling.panels * kHalfPanelBytes; }
  __host__ __device__ int stage_bytes() const { return 2 * half_weights_bytes() + tiling.rows * kBoxRowBytes; }
  __device__ bool takes_turns() const { return tiling.panels == kWarpgroupWarps; }
};

using Sums = PanelSums<Tiling::kMostRows>;

__device__ void produce(const Arguments& arguments, uint32_t stages, StageRing ring) {
  const int half_bytes = arguments.half_weights_bytes();
  const auto fetch_weights = [&](const StageRing& at, int panel, int box) {
    const int half = blockIdx.x % 2;
    at.expect(2 * half_bytes + arguments.tiles.most_rows() * kBoxRowBytes);
    copy_half_quads_to_pair(stages + at.stage() * arguments.stage_bytes() + half * half_bytes, arguments.weights,
                            box * kBoxColumns, half, panel, at.full_barrier());
  };

  const Tile first = arguments.tiles[blockIdx.x];
  int fetched_early = arguments.has_old_weights ? min(arguments.stages, arguments.boxes) : 0;
  StageRing early = ring;
#pragma unroll 1
  for (int index = 0; index < fetched_early; ++index, early.advance()) {
    fetch_weights(early, first.first_panel, index);
  }
  wait_for_inputs();

  for (int index = blockIdx.x; index < arguments.tiles.size(); index += gridDim.x) {
    const Tile tile = arguments.tiles[index];
#pragma unroll 1
    for (int box = 0; box < arguments.boxes; ++box, ring.advance()) {
      if (fetched_early > 0) {
        --fetched_early;
      } else {
        ring.wait_until_empty();
        fetch_weights(ring, tile.first_panel, box);
      }
      copy_box(stages + ring.stage() * arguments.stage_bytes() + 2 * half_bytes, arguments.input,
               {box * kBoxColumns, tile.first_row, 0}, ring.full_barrier());
    }
  }
}

/// Multiplies a tile's boxes at the narrowest width that holds its rows, and calls `started` once all are under way.
template <typename T, bool kFp8, int kRows, typename Started>
__device__ __forceinline__ void multiply_tile(const Arguments& arguments, uint32_t stages, int own_weights,
                                              StageRing& ring, Sums& sums, Started started) {
  if constexpr (kRows < Tiling::kMostRows) {
    if (arguments.tiling.rows > kRows) {
      return multiply_tile<T, kFp8, kRows + Tiling::kRowStep>(arguments, stages, own_weights, ring, sums, started);
    }
  }
  const int half_bytes = arguments.half_weights_bytes();
  int previous_stage = -1;
  int boxes_left = arguments.boxes;
  pin(sums);
  // CUDA 12.1 serialises the wgmmas if the loop might not run.
#pragma unroll 1
  do {
    ring.wait_until_full();
    const uint32_t stage = stages + ring.stage() * arguments.stage_bytes();
    const uint64_t weights[2] = {describe_operand(stage + own_weights),
                                 describe_operand(stage + own_weights + half_bytes)};
    const uint64_t input = describe_operand(stage + 2 * half_bytes);
    begin_wgmma();
#pragma unroll
    for (int offset = 0; offset < kBoxRowBytes; offset += 32) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        multiply_add_shared_async<T, kFp8, kRows>(sums[half], weights[half] + offset / 16, input + offset / 16);
      }
    }
    commit_wgmma();
    wait_for_wgmma<1>();
    if (previous_stage >= 0) ring.release_in_pair(previous_stage);
    previous_stage = ring.stage();
    ring.advance();
  } while (--boxes_left > 0);
  started();
  wait_for_wgmma<0>();
  pin(sums);
  ring.release_in_pair(previous_stage);
}

template <typename T, bool kFp8>
__device__ void consume(const Arguments& arguments, uint32_t stages, StageRing ring, int warp) {
  const int warpgroup = warp / kWarpgroupWarps;
  const bool takes_turns = arguments.takes_turns();
  const int own_panel = takes_turns ? warp % kWarpgroupWarps : warp;
  const int own_weights = own_panel / kWarpgroupWarps * kWarpgroupWarps * kHalfPanelBytes;
  const Turns turns(takes_turns ? warpgroup : 0);
  wait_for_inputs();
  bool is_own = !takes_turns || warpgroup == 0;
  for (int index = blockIdx.x; index < arguments.tiles.size(); index += gridDim.x, is_own ^= takes_turns) {
    if (!is_own) {
      ring.skip(arguments.boxes);
      continue;
    }
    const Tile tile = arguments.tiles[index];
    const int panel = tile.first_panel + own_panel;
    if (takes_turns) turns.take();
    prefetch_panel(arguments.epilogue, tile.first_row, tile.rows, panel);
    Sums sums = {};
    multiply_tile<T, kFp8, Tiling::kLeastPairedRows>(arguments, stages, own_weights, ring, sums, [&] {
      if (takes_turns && index + gridDim.x < arguments.tiles.size()) turns.pass();
    });
    store_panel<T, Tiling::kMostRows, true>(arguments.epilogue, tile.first_row, tile.rows, panel, sums);
  }
}

template <typename T, bool kFp8>
__global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(kConsumerWarps* kWarpLanes + kWarpgroupThreads, 1)
    dense_kernel(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) std::byte shared[];
  const StageRing ring(shared_address(shared) + arguments.stages * arguments.stage_bytes(), arguments.stages);
  let_next_kernel_start();
  if (threadIdx.x == 0) {
    ring.initialize(2 * arguments.tiling.panels);
    prefetch_map(arguments.input);
    prefetch_map(arguments.weights);
  }
  synchronize_cluster();

  const int warp = warp_index();
  if (warp >= kConsumerWarps) {
    give_up_registers<24>();
    if (warp == kConsumerWarps && elect_one()) produce(arguments, shared_address(shared), ring);
  } else {
    take_registers<240>();
    consume<T, kFp8>(arguments, shared_address(shared), ring, warp);
  }
  synchronize_cluster();  // The other block may still signal this one's barriers.
}

}  // namespace

void dense_gemm_sm90(Launcher& launcher, TensorMaps& tensor_maps, const Rows& input, const std::byte* weights,
                     const PackedMatrix& matrix, const Tiling& tiling, const Epilogue& epilogue) {
  const GpuLimits& limits = launcher.limits();
  const TileList tiles(tiling, matrix, input.count);
  // TMA takes two FP8 values for one column.
  const auto columns = static_cast<int>(input.row_bytes() / 2);
  Arguments arguments{.input = tensor_maps.describe_matrices(input.data, 1, input.count, columns, tiles.most_rows()),
                      .weights = tensor_maps.describe_quads(weights, matrix.panels(), columns, tiling.panels),
                      .epilogue = epilogue,
                      .tiles = tiles,
                      .tiling = tiling,
                      .boxes = ceil_div(columns, kBoxColumns),
                      .has_old_weights = weights == matrix.weights};
  arguments.stages =
      std::min((limits.block_shared_bytes - StageRing::kBarrierBytes) / arguments.stage_bytes(), StageRing::kMaxStages);
  const LaunchShape shape{dim3(std::min(tiles.size(), limits.multiprocessors / 2 * 2)),
                          kConsumerWarps * kWarpLanes + kWarpgroupThreads,
                          arguments.stages * arguments.stage_bytes() + StageRing::kBarrierBytes};
  with_type(matrix.compute_type, [&]<typename T>(T) {
    launcher.launch(input.type == DType::f8_e4m3 ? dense_kernel<T, true> : dense_kernel<T, false>, shape, arguments);
  });
}

}  // namespace tailrace::cuda
