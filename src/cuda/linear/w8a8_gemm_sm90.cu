// FP8 inputs by FP8 weights as they are packed, so that no weight is copied or rounded again. A lane's words are A
// operands of wgmma as they stand, once the inputs are in the same order.
//
// Blocks run in clusters of two on tiles of the same outputs, and each fetches half of the weights for both.
//
// With scales by block, the sums are in units of the latest chunk's, and are converted when the next has another. The
// warpgroups then take the tensor cores in turn, a chunk each, so that one converts while the other multiplies.
#include <algorithm>

#include "cuda/linear/gemm_tiles.cuh"
#include "cuda/linear/panel_sums.cuh"
#include "cuda/wgmma.cuh"

namespace tailrace::cuda {
namespace {

constexpr int kPanels = Tiling::kW8A8Panels;
constexpr int kValueBytes = kPanelOutputs * kChunkInputs;
constexpr int kChunkBytes = kValueBytes + kGroupBytes;
constexpr int kWeightsBytes = kPanels * kChunkBytes;
constexpr int kBlockThreads = kPanels * kWarpLanes + kWarpgroupThreads;
/// How long before a tile's end L2 is asked for the values that it adds to. Earlier, they would be evicted.
constexpr int kPrefetchChunks = 3;
/// Shorter tiles are bound by reading the weights.
constexpr int kLeastUnscaledRows = 96;
static_assert(kChunkInputs == kBoxRowBytes && kWeightsBytes % 1024 == 0);

/// A stage holds a chunk of each panel, then the input.
struct Arguments {
  CUtensorMap input;
  PackedMatrix matrix;
  Epilogue epilogue;
  TileList tiles;
  int rows;
  int tile_rows;
  int stages;

  __host__ __device__ int stage_bytes() const { return kWeightsBytes + tile_rows * kBoxRowBytes; }
};

using Sums = PanelSums<Tiling::kMostRows>;

__device__ void produce(const Arguments& arguments, uint32_t stages, StageRing ring) {
  const PackedMatrix& matrix = arguments.matrix;
  const auto fetch_weights = [&](const StageRing& at, int first_panel, int chunk) {
    at.expect(kWeightsBytes + arguments.tiles.most_rows() * kBoxRowBytes);
#pragma unroll 1
    for (int panel = blockIdx.x % 2; panel < kPanels; panel += 2) {
      const size_t index = static_cast<size_t>(min(first_panel + panel, matrix.panels() - 1)) * matrix.chunks() + chunk;
      copy_to_pair(stages + at.stage() * arguments.stage_bytes() + panel * kChunkBytes,
                   matrix.weights + index * kChunkBytes, kChunkBytes, at.full_barrier());
    }
  };

  const Tile first = arguments.tiles[blockIdx.x];
  int fetched_early = min(arguments.stages, first.end_chunk - first.first_chunk);
  StageRing early = ring;
#pragma unroll 1
  for (int chunk = 0; chunk < fetched_early; ++chunk, early.advance()) {
    fetch_weights(early, first.first_panel, first.first_chunk + chunk);
  }
  wait_for_inputs();

  for (int index = blockIdx.x; index < arguments.tiles.size(); index += gridDim.x) {
    const Tile tile = arguments.tiles[index];
#pragma unroll 1
    for (int chunk = tile.first_chunk; chunk < tile.end_chunk; ++chunk, ring.advance()) {
      if (fetched_early > 0) {
        --fetched_early;
      } else {
        ring.wait_until_empty();
        fetch_weights(ring, tile.first_panel, chunk);
      }
      copy_box(stages + ring.stage() * arguments.stage_bytes() + kWeightsBytes, arguments.input,
               {chunk * kBoxColumns, tile.first_row, 0}, ring.full_barrier());
    }
  }
}

template <int kRows>
__device__ __forceinline__ void scale_outputs(Sums& sums, const float (&factors)[4]) {
#pragma unroll
  for (int index = 0; index < kRows; ++index) {
    sums[index / 4 % 2][index / 8][index % 4] *= factors[index / 2 % 4];
  }
}

__device__ __forceinline__ void load_step(uint32_t chunk, int step, uint4 (&halves)[2]) {
  const uint4 low = load_shared(chunk + 2 * step * kStepBytes + lane_index() * 16);
  const uint4 high = load_shared(chunk + (2 * step + 1) * kStepBytes + lane_index() * 16);
  halves[0] = {low.x, low.y, high.x, high.y};
  halves[1] = {low.z, low.w, high.z, high.w};
}

/// Multiplies a tile's chunks at the narrowest width that holds its rows.
template <int kRows, typename Prefetch>
__device__ __forceinline__ void multiply_tile(const Arguments& arguments, uint32_t stages, int warp, const Turns& turns,
                                              StageRing& ring, int chunks_left, Sums& sums, float (&units)[4],
                                              Prefetch prefetch) {
  if constexpr (kRows < Tiling::kMostRows) {
    if (arguments.tile_rows > kRows) {
      return multiply_tile<kRows + Tiling::kRowStep>(arguments, stages, warp, turns, ring, chunks_left, sums, units,
                                                     prefetch);
    }
  }
  // A unit of zero would lose the sums.
  constexpr float kLeastUnit = 1e-20F;
#pragma unroll 1
  do {
    if (chunks_left == kPrefetchChunks) prefetch();
    ring.wait_until_full();
    const uint32_t stage = stages + ring.stage() * arguments.stage_bytes();
    const uint32_t chunk = stage + warp * kChunkBytes;
    const float4 stored = bits_as<float4>(load_shared(chunk + kValueBytes + lane_index() / 4 * 16));
    uint4 weights[kChunkSteps][2];
#pragma unroll
    for (int step = 0; step < kChunkSteps; ++step) load_step(chunk, step, weights[step]);
    const float scales[4] = {stored.x, stored.y, stored.z, stored.w};
    float factors[4];
    bool changes = false;
#pragma unroll
    for (int output = 0; output < 4; ++output) {
      const float unit = fabsf(scales[output]) < kLeastUnit ? kLeastUnit : scales[output];
      changes |= unit != units[output];
      factors[output] = __fdividef(units[output], unit);
      units[output] = unit;
    }
    if (__any_sync(kAllLanes, changes)) scale_outputs<kRows>(sums, factors);
    pin(sums);
    pin(weights);
    const uint64_t input = describe_operand(stage + kWeightsBytes);
    turns.take();
    begin_wgmma();
#pragma unroll
    for (int step = 0; step < kChunkSteps; ++step) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        multiply_add_fp8_async<kRows>(sums[half], weights[step][half], input + step * kStepInputs / 16);
      }
    }
    commit_wgmma();
    turns.pass();
    wait_for_wgmma<0>();
    pin(sums);
    ring.release_in_pair(ring.stage());
    ring.advance();
  } while (--chunks_left > 0);
}

/// With one scale for each output the sums need no converting, so both warpgroups always have wgmmas under way.
template <int kRows, typename Prefetch>
__device__ __forceinline__ void multiply_unscaled(const Arguments& arguments, uint32_t stages, int warp,
                                                  StageRing& ring, int chunks_left, PanelSums<kRows>& sums,
                                                  Prefetch prefetch) {
  constexpr int kSteps = kChunkSteps / 2;
  int previous_stage = -1;
  pin(sums);
#pragma unroll 1
  do {
    if (chunks_left == kPrefetchChunks) prefetch();
    ring.wait_until_full();
    const uint32_t stage = stages + ring.stage() * arguments.stage_bytes();
    const uint64_t input = describe_operand(stage + kWeightsBytes);
#pragma unroll
    for (int first = 0; first < kChunkSteps; first += kSteps) {
      uint4 weights[kSteps][2];
#pragma unroll
      for (int step = 0; step < kSteps; ++step) load_step(stage + warp * kChunkBytes, first + step, weights[step]);
      pin(weights);
      begin_wgmma();
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          multiply_add_fp8_async<kRows>(sums[half], weights[step][half], input + (first + step) * kStepInputs / 16);
        }
      }
      commit_wgmma();
      wait_for_wgmma<1>();
      if (first == 0 && previous_stage >= 0) ring.release_in_pair(previous_stage);
    }
    previous_stage = ring.stage();
    ring.advance();
  } while (--chunks_left > 0);
  wait_for_wgmma<0>();
  pin(sums);
  ring.release_in_pair(previous_stage);
}

/// By one special function, where a sigmoid takes two. The error is under 2^-12 of `x`, far below the inputs' rounding.
__device__ __forceinline__ float quick_silu(float x) {
  float tanh;
  asm("tanh.approx.f32 %0, %1;" : "=f"(tanh) : "f"(x / 2));
  return fmaf(x / 2, tanh, x / 2);
}

/// A lane has the scale of every 32nd row.
using RowScales = float[Tiling::kMostRows / kWarpLanes];

/// As `store_panel` with no addend. Nothing hides its time, so it is unrolled and waits for no load.
template <typename T, int kRows>
__device__ __forceinline__ void store_tile(const Epilogue& to, const Tile& tile, int split_rows, int panel,
                                           const PanelSums<kRows>& sums, float4 units, const RowScales& row_scales) {
  const int output = panel * kPanelOutputs + lane_index() / 4 * 4;
  const int rows = has_output(to, output) ? tile.rows : 0;
  const float4 bias = to.bias != nullptr && rows > 0 ? *reinterpret_cast<const float4*>(to.bias + output) : float4{};
  const auto each_row = [&](auto* first, auto store) {
#pragma unroll
    for (int index = 0; index < kRows / 4; ++index) {
      if (index % 8 == 0 && 4 * index >= tile.rows) break;
      const float scale = __shfl_sync(kAllLanes, row_scales[index / 8], lane_row(index % 8));
      const float4 quad = lane_quad<kRows>(sums, index) * units * scale + bias;
      store(lane_row(index) < rows, first + lane_row(index) * to.rows.width, quad);
    }
  };
  if (to.accumulate) {
    each_row(element_at<float>(to.rows, tile.first_row, output), add_in_l2_if);
  } else if (to.rows.type == DType::f32) {
    const int first_row = tile.split * split_rows + tile.first_row;
    each_row(element_at<float>(to.rows, first_row, output),
             [](bool exists, float* place, float4 quad) { store_if(exists, place, bits_as<uint4>(quad)); });
  } else if (to.gated && to.curve == GateCurve{}) {
    each_row(element_at<T>(to.rows, tile.first_row, output / 2), [&](bool exists, T* place, float4 quad) {
      store_if(exists, place, pack_pair<T>(quick_silu(quad.x) * quad.y, quick_silu(quad.z) * quad.w));
    });
  } else if (to.gated) {
    each_row(element_at<T>(to.rows, tile.first_row, output / 2), [&](bool exists, T* place, float4 quad) {
      const float2 gated = gate(to.curve, quad);
      store_if(exists, place, pack_pair<T>(gated.x, gated.y));
    });
  } else {
    each_row(element_at<T>(to.rows, tile.first_row, output),
             [](bool exists, T* place, float4 quad) { store_if(exists, place, pack_quad<T>(quad)); });
  }
}

/// `kIsUsual`: `store_tile` can apply the epilogue. `kIsUnscaled`: for `multiply_unscaled` and tiles of kRows.
template <typename T, bool kIsUsual, bool kIsUnscaled, int kRows>
__device__ void consume(const Arguments& arguments, uint32_t stages, StageRing ring, int warp) {
  const PackedMatrix& matrix = arguments.matrix;
  const Epilogue& to = arguments.epilogue;
  const Turns turns(kIsUnscaled ? 0 : warp / kWarpgroupWarps);
  wait_for_inputs();
  for (int index = blockIdx.x; index < arguments.tiles.size(); index += gridDim.x) {
    const Tile tile = arguments.tiles[index];
    const int panel = tile.first_panel + warp;
    const int chunks = tile.end_chunk - tile.first_chunk;
    const auto prefetch = [&] { prefetch_panel(to, tile.first_row, tile.rows, panel); };
    RowScales row_scales;
#pragma unroll
    for (int part = 0; part * kWarpLanes < kRows; ++part) {
      row_scales[part] = to.row_scales[tile.first_row + min(part * kWarpLanes + lane_index(), tile.rows - 1)];
    }
    PanelSums<kRows> sums = {};
    float units[4] = {1, 1, 1, 1};
    if constexpr (kIsUnscaled) {
      const std::byte* scales = matrix.chunk(min(panel, matrix.panels() - 1), 0) + kValueBytes;
      const float4 own = __ldg(reinterpret_cast<const float4*>(scales) + lane_index() / 4);
      multiply_unscaled<kRows>(arguments, stages, warp, ring, chunks, sums, prefetch);
      memcpy(units, &own, sizeof(units));
    } else {
      multiply_tile<Tiling::kLeastPairedRows>(arguments, stages, warp, turns, ring, chunks, sums, units, prefetch);
    }
    if constexpr (kIsUsual) {
      store_tile<T, kRows>(to, tile, arguments.rows, panel, sums, {units[0], units[1], units[2], units[3]}, row_scales);
    } else {
      scale_outputs<kRows>(sums, units);
      store_panel<T, kRows, true>(to, tile.first_row, tile.rows, panel, sums);
    }
  }
  if (!kIsUnscaled && warp < kWarpgroupWarps) turns.take();  // The other has passed once more.
}

template <typename T, bool kIsUsual, bool kIsUnscaled = false, int kRows = Tiling::kMostRows>
__global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(kBlockThreads, 1)
    w8a8_kernel(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) std::byte shared[];
  const StageRing ring(shared_address(shared) + arguments.stages * arguments.stage_bytes(), arguments.stages);
  let_next_kernel_start();
  if (threadIdx.x == 0) {
    ring.initialize(2 * kPanels);
    prefetch_map(arguments.input);
  }
  synchronize_cluster();

  const int warp = warp_index();
  if (warp >= kPanels) {
    give_up_registers<24>();
    if (warp == kPanels && elect_one()) produce(arguments, shared_address(shared), ring);
  } else {
    take_registers<240>();
    consume<T, kIsUsual, kIsUnscaled, kRows>(arguments, shared_address(shared), ring, warp);
  }
  synchronize_cluster();  // The other block may still signal this one's barriers.
}

/// Each height without scales is a kernel, since ptxas would serialise the wgmmas of one with several.
template <typename T, int kRows = Tiling::kMostRows>
auto usual_kernel(int unscaled_rows) -> void (*)(Arguments) {
  if constexpr (kRows < kLeastUnscaledRows) {
    return w8a8_kernel<T, true>;
  } else {
    return unscaled_rows == kRows ? w8a8_kernel<T, true, true, kRows>
                                  : usual_kernel<T, kRows - Tiling::kRowStep>(unscaled_rows);
  }
}

}  // namespace

void w8a8_gemm_sm90(Launcher& launcher, TensorMaps& tensor_maps, const Rows& input, const PackedMatrix& matrix,
                    const Tiling& tiling, const Epilogue& epilogue) {
  const GpuLimits& limits = launcher.limits();
  const TileList tiles(tiling, matrix, input.count);
  // TMA takes two FP8 values for one column.
  Arguments arguments{tensor_maps.describe_matrices(input.data, 1, input.count, input.width / 2, tiles.most_rows()),
                      matrix,
                      epilogue,
                      tiles,
                      input.count,
                      tiling.rows,
                      0};
  arguments.stages = (limits.block_shared_bytes - StageRing::kBarrierBytes) / arguments.stage_bytes();
  const LaunchShape shape{dim3(std::min(tiles.size(), limits.multiprocessors / 2 * 2)), kBlockThreads,
                          arguments.stages * arguments.stage_bytes() + StageRing::kBarrierBytes};
  const bool is_usual = epilogue.addend.data == nullptr && !(epilogue.gated && epilogue.rows.type == DType::f32);
  with_type(matrix.compute_type, [&]<typename T>(T) {
    const auto usual = usual_kernel<T>(matrix.scaled_by_output ? tiling.rows : 0);
    launcher.launch(is_usual ? usual : w8a8_kernel<T, false>, shape, arguments);
  });
}

}  // namespace tailrace::cuda
