// 16-bit and FP8 products by wgmma, for those with work to do after the sums, which cuBLASLt would leave to a second
// pass. Two warpgroups take a block's tiles in turn, so that one has the tensor cores while the other stores. Blocks
// run in pairs on tiles of the same outputs, and each fetches half of the weights for both.
#include <algorithm>

#include "cuda/hopper.cuh"
#include "cuda/linear/epilogue.cuh"
#include "cuda/linear/tiles.cuh"

namespace tailrace::cuda {
namespace {

constexpr int kSide = 128;
constexpr int kHalfRows = kSide / 2;
constexpr int kBoxBytes = kSide * kBoxColumns * 2;
/// A box of input, then one of weights.
constexpr int kStageBytes = 2 * kBoxBytes;
constexpr int kStages = 7;
constexpr int kConsumerThreads = 2 * kWarpgroupThreads;

struct Arguments {
  CUtensorMap input;
  CUtensorMap weights;
  Destination destination;
  TileList tiles;
  int boxes;
};

using HalfSums = float[kSide / 8][4];

__device__ void produce(const Arguments& arguments, uint32_t stages, StageRing ring) {
  for (int index = blockIdx.x; index < arguments.tiles.size(); index += gridDim.x) {
    const Tile tile = arguments.tiles[index];
#pragma unroll 1
    for (int box = 0; box < arguments.boxes; ++box, ring.advance()) {
      const uint32_t stage = stages + ring.stage() * kStageBytes;
      ring.wait_until_empty();
      ring.expect(kStageBytes);
      copy_box(stage, arguments.input, {box * kBoxColumns, tile.first_row, 0}, ring.full_barrier());
      const int share = blockIdx.x % 2;
      copy_box_to_pair(stage + kBoxBytes + share * (kBoxBytes / 2), arguments.weights,
                       {box * kBoxColumns, tile.first_panel * kPanelOutputs + share * kHalfRows, 0},
                       ring.full_barrier());
    }
  }
}

/// Stores a warp's 16 rows. Neighbouring lanes trade pairs of sums, so that each has whole quads.
template <typename T>
__device__ __forceinline__ void store_rows(const Destination& to, int first_row, int first_output,
                                           const HalfSums& sums) {
  const int lane = lane_index();
  const bool odd = lane % 2 == 1;
  float4 quads[kSide / 8];
#pragma unroll
  for (int index = 0; index < kSide / 8; ++index) {
    const float* even_tile = sums[index / 2 * 2] + index % 2 * 2;
    const float* odd_tile = sums[index / 2 * 2 + 1] + index % 2 * 2;
    const float first = __shfl_xor_sync(kAllLanes, odd ? even_tile[0] : odd_tile[0], 1);
    const float second = __shfl_xor_sync(kAllLanes, odd ? even_tile[1] : odd_tile[1], 1);
    quads[index] =
        odd ? float4{first, second, odd_tile[0], odd_tile[1]} : float4{even_tile[0], even_tile[1], first, second};
  }
  store_quads<T, true>(to, quads, [&](int index) {
    const int row = first_row + lane / 4 + index % 2 * 8;
    const int output = first_output + index / 2 * 16 + (odd ? 8 : 0) + lane / 2 % 2 * 4;
    return QuadPlace{row, output, row < to.rows.count && has_output(to, output)};
  });
}

/// Each thread asks L2 for one row of what the tile will add to.
__device__ void prefetch_old_values(const Destination& to, const Tile& tile) {
  const int row = tile.first_row + threadIdx.x % kWarpgroupThreads;
  const int output = tile.first_panel * kPanelOutputs;
  if (row >= to.rows.count) return;
  for (int column = output; column < min(output + kSide, to.rows.width); column += 32) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(element_at<float>(to.rows, row, column)));
  }
}

/// Starts sums (64 x 128) += a (64 x 32 bytes) * b.
template <typename T, bool kFp8>
__device__ __forceinline__ void multiply_step(HalfSums& sums, uint64_t a, uint64_t b) {
  if constexpr (kFp8) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3 {" TAILRACE_LIST_16 "}, %64, %65, 1, 1, 1;"
                 : TAILRACE_SUMS_16(0)
                 : "l"(a), "l"(b));
  } else {
    multiply_add_async<T>(sums, a, b);
  }
}

template <typename T, bool kFp8>
__device__ void consume(const Arguments& arguments, uint32_t stages, StageRing ring, int warp) {
  const int warpgroup = warp / kWarpgroupWarps;
  const Turns turns(warpgroup);
  if (warpgroup == 1) ring.skip(arguments.boxes);
  for (int index = blockIdx.x + warpgroup * gridDim.x; index < arguments.tiles.size(); index += 2 * gridDim.x) {
    const Tile tile = arguments.tiles[index];
    HalfSums sums[2] = {};
    pin(sums);
    turns.take();
    if (arguments.destination.accumulate) prefetch_old_values(arguments.destination, tile);
    int previous_stage = -1;
#pragma unroll 1
    for (int box = 0; box < arguments.boxes; ++box, ring.advance()) {
      ring.wait_until_full();
      const uint64_t input = describe_operand(stages + ring.stage() * kStageBytes);
      const uint64_t weights = input + kBoxBytes / 16;
      begin_products();
#pragma unroll
      for (int offset = 0; offset < kBoxColumns * 2; offset += 32) {
        multiply_step<T, kFp8>(sums[0], input + offset / 16, weights + offset / 16);
        multiply_step<T, kFp8>(sums[1], input + (kBoxBytes / 2 + offset) / 16, weights + offset / 16);
      }
      commit_products();
      wait_for_products<1>();
      if (previous_stage >= 0) ring.release_in_pair(previous_stage);
      previous_stage = ring.stage();
    }
    if (index + gridDim.x < arguments.tiles.size()) turns.pass();
    wait_for_products<0>();
    pin(sums);
    ring.release_in_pair(previous_stage);
    ring.skip(arguments.boxes);

    // Moving the second half down lets the loop stay rolled, which keeps the code small.
#pragma unroll 1
    for (int first_row = 0; first_row < kSide; first_row += kHalfRows) {
      store_rows<T>(arguments.destination, tile.first_row + first_row + warp % kWarpgroupWarps * 16,
                    tile.first_panel * kPanelOutputs, sums[0]);
#pragma unroll
      for (int sum = 0; sum < kSide / 2; ++sum) sums[0][sum / 4][sum % 4] = sums[1][sum / 4][sum % 4];
    }
  }
}

template <typename T, bool kFp8>
__global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(kConsumerThreads + kWarpgroupThreads, 1)
    dense_kernel(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) std::byte shared[];
  const StageRing ring(shared_address(shared) + kStages * kStageBytes, kStages);
  let_next_kernel_start();
  if (threadIdx.x == 0) {
    ring.initialize(2 * kWarpgroupWarps);
    prefetch_map(arguments.input);
    prefetch_map(arguments.weights);
  }
  synchronize_cluster();
  wait_for_inputs();

  const int warp = warp_index();
  if (warp >= kConsumerThreads / kWarpLanes) {
    give_up_registers<40>();
    if (warp == kConsumerThreads / kWarpLanes && elect_one()) produce(arguments, shared_address(shared), ring);
  } else {
    take_registers<232>();
    consume<T, kFp8>(arguments, shared_address(shared), ring, warp);
  }
  synchronize_cluster();  // The other block may still signal this one's barriers.
}

}  // namespace

bool dense_fills_card(const CardLimits& limits, const PackedMatrix& matrix, int rows) {
  return rows > kSide && 4 * ceil_div(rows, kSide) * ceil_div(matrix.outputs, kSide) >= 3 * limits.multiprocessors;
}

void multiply_dense_sm90(Launcher& launcher, BoxDescriber& describer, const Rows& input, const std::byte* weights,
                         const PackedMatrix& matrix, const Destination& destination) {
  const TileList tiles({kSide, kSide / kPanelOutputs}, matrix, round_up(input.count, 2 * kSide));
  // The copy engine takes two FP8 values for one column.
  const auto columns = static_cast<int>(input.row_bytes() / 2);
  const Arguments arguments{describer.describe_matrices(input.data, 1, input.count, columns, kSide),
                            describer.describe_matrices(weights, 1, matrix.outputs, columns, kHalfRows), destination,
                            tiles, ceil_div(columns, kBoxColumns)};
  const LaunchShape shape{dim3(std::min(tiles.size(), launcher.limits().multiprocessors / 2 * 2)),
                          kConsumerThreads + kWarpgroupThreads, kStages * kStageBytes + StageRing::kBarrierBytes};
  with_type(matrix.compute_type, [&]<typename T>(T) {
    launcher.launch(input.type == DType::f8_e4m3 ? dense_kernel<T, true> : dense_kernel<T, false>, shape, arguments);
  });
}

}  // namespace tailrace::cuda
