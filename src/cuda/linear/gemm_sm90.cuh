// GEMM by wgmma, except for the shortest tile. One producer thread issues the TMA loads. Each consumer warp
// unpacks one panel into registers, as the A operand, while the tensor cores work on its last step. Persistent
// blocks walk the tiles, so the next tile loads while this one is stored.
#pragma once

#include "cuda/linear/dense_reader.cuh"
#include "cuda/linear/fma_reader.cuh"
#include "cuda/linear/stream_k.cuh"
#include "cuda/linear/whole_group.cuh"
#include "cuda/wgmma.cuh"

namespace tailrace::cuda::hopper_gemm {

inline constexpr int kChunkBoxes = kChunkInputs / kBoxColumns;
/// How long before a tall tile's end L2 is asked for the values that it adds to.
inline constexpr int kPrefetchChunks = 4;

/// Tall tiles need more registers than an even share, which only whole warpgroups can hand over.
constexpr bool trades_registers(int rows) { return rows > 64; }
constexpr int producer_threads(int rows) { return trades_registers(rows) ? kWarpgroupThreads : kWarpLanes; }
/// What a kernel is compiled for. Four warpgroups, which no block has, hold it to 128 registers, so that the small
/// kernels on both sides find room beside it. Most readers need more than that past 32 rows.
template <typename Reader>
constexpr int bounding_threads(int rows) {
  const bool is_lean = std::is_same_v<Reader, ChunkReader<typename Reader::Element, true>>;
  return (rows <= (is_lean ? 64 : 32) ? 4 : 3) * kWarpgroupThreads;
}

struct Arguments {
  CUtensorMap input;
  CUtensorMap weights;
  PackedMatrix matrix;
  Epilogue epilogue;
  TileSchedule tiles;
  int rows;
  int tile_panels;
  int stages;
  /// Those whose weights are fetched before the input exists.
  int early_stages;
  /// Null, or where the kernel ahead says that the input is ready, long before it ends.
  const int* input_signal;
  const uint8_t* scale_shifts;
};

/// Shared memory holds every stage's input, then every stage's weights, then the barriers.
template <int kRows>
struct Stages {
  static constexpr int kBoxBytes = kRows * kBoxRowBytes;
  static constexpr int kInputBytes = kChunkBoxes * kBoxBytes;

  uint32_t base;
  int count;
  int weight_bytes;

  __device__ uint32_t input(int stage) const { return base + stage * kInputBytes; }
  __device__ uint32_t weights(int stage) const { return input(count) + stage * weight_bytes; }
  __device__ uint32_t barriers() const { return weights(count); }
};

template <typename Reader, int kRows>
__device__ void produce(const Arguments& arguments, const Stages<kRows>& stages, StageRing ring) {
  const PackedMatrix& matrix = arguments.matrix;
  const auto fetch_weights = [&](const StageRing& at, const Tile& tile, int chunk) {
    at.expect(arguments.tiles.most_rows() * kChunkInputs * 2 + stages.weight_bytes);
    if constexpr (kReadsDense<Reader>) {
      // Past its inputs, an output's box holds the next output's weights, which meet zeros.
#pragma unroll
      for (int box = 0; box < Reader::kBoxes; ++box) {
        const int column = box / 2 * matrix.inputs + chunk * kChunkInputs + box % 2 * kBoxColumns;
        copy_box(stages.weights(at.stage()) + (box % 2 * 4 + box / 2) * Reader::kBoxBytes, arguments.weights,
                 {column, tile.first_panel * kPanelOutputs / 4, 0}, at.full_barrier());
      }
    } else {
      copy_box(stages.weights(at.stage()), arguments.weights, {0, Reader::kValueBytes / 1024 * chunk, tile.first_panel},
               at.full_barrier());
    }
  };

  Tile tile;
  arguments.tiles.find<kRows>(0, tile);
  int fetched_early = min(arguments.early_stages, tile.end_chunk - tile.first_chunk);
  StageRing early = ring;
#pragma unroll 1
  for (int index = 0; index < fetched_early; ++index, early.advance()) {
    fetch_weights(early, tile, tile.first_chunk + index);
  }
  prefetch_map(arguments.input);
  if (arguments.input_signal == nullptr) {
    wait_for_inputs();
  } else {
    wait_for_signal(arguments.input_signal);
    asm volatile("fence.proxy.async.global;" ::: "memory");
  }

  int turn = 0;
  do {
#pragma unroll 1
    for (int chunk = tile.first_chunk; chunk < tile.end_chunk; ++chunk, ring.advance()) {
      if (fetched_early > 0) {
        --fetched_early;
      } else {
        ring.wait_until_empty();
        fetch_weights(ring, tile, chunk);
      }
#pragma unroll
      for (int box = 0; box < kChunkBoxes; ++box) {
        copy_box(stages.input(ring.stage()) + box * stages.kBoxBytes, arguments.input,
                 {chunk * kChunkInputs + box * kBoxColumns, tile.first_row, 0}, ring.full_barrier());
      }
    }
  } while (arguments.tiles.find<kRows>(++turn, tile));
}

/// Calls `multiply(tile, sums)` for each of the block's turns, and sees to its sums. `look_ahead(tile)` comes early
/// enough to hide a load.
template <typename T, int kRows, typename Multiply, typename LookAhead>
__device__ __forceinline__ void for_each_tile(const Arguments& arguments, int warp, Multiply multiply,
                                              LookAhead look_ahead) {
  Tile tile;
  arguments.tiles.find<kRows>(0, tile);
  look_ahead(tile);
  if (arguments.input_signal == nullptr) wait_for_inputs();
  int turn = 0;
  do {
    PanelSums<kRows> sums = {};
    multiply(tile, sums);
    if (Tile next; arguments.tiles.find<kRows>(turn + 1, next)) look_ahead(next);
    wait_for_inputs();
    if (arguments.tiles.settle<kRows>(tile, warp, sums)) {
      store_panel<T, kRows>(arguments.epilogue, tile.split * arguments.rows + tile.first_row, tile.rows,
                            tile.first_panel + warp, sums);
    }
    asm volatile("" : "+r"(turn));  // Or the next tile would take registers meanwhile.
  } while (arguments.tiles.find<kRows>(++turn, tile));
}

template <typename T, int kRows, typename Multiply>
__device__ __forceinline__ void for_each_tile(const Arguments& arguments, int warp, Multiply multiply) {
  for_each_tile<T, kRows>(arguments, warp, multiply, [](const Tile& /*tile*/) {});
}

/// The same value, which the compiler can no longer choose to work out again inside a loop.
__device__ __forceinline__ uint32_t opaque(uint32_t value) { return __shfl_sync(kAllLanes, value, 0); }

template <typename Reader, int kRows>
__device__ void consume(const Arguments& arguments, const Stages<kRows>& stages, StageRing ring, int warp) {
  using T = typename Reader::Element;
  const PackedMatrix& matrix = arguments.matrix;
  constexpr bool kByFma = std::is_same_v<Reader, ChunkReader<half, true>>;
  std::conditional_t<kByFma, FmaReader, Reader> reader(opaque(stages.weights(0) + warp * panel_stride<Reader>(matrix)),
                                                       matrix.group_shift());
  const uint32_t weight_bytes = opaque(stages.weight_bytes);
  const uint64_t first_input = describe_operand(opaque(stages.input(0)));
  int shift = 0;
  const auto look_ahead = [&](const Tile& tile) {
    const int panel = min(tile.first_panel + warp, matrix.panels() - 1);
    if (kByFma) shift = __ldg(arguments.scale_shifts + panel * kPanelQuads + lane_index() / 4);
  };
  const auto multiply = [&](const Tile& tile, PanelSums<kRows>& sums) {
    const OutputScales<Reader> scales(matrix, tile.first_panel + warp);
    if constexpr (kByFma) reader.begin_panel(shift);
    pin(sums);
    int previous_stage = -1;
    ring.wait_until_full();
    // Each step's words are loaded a step early, since nothing else covers the wait for them in a short tile.
    auto ahead = reader.load(0, ring.stage() * weight_bytes);
#pragma unroll 1
    for (int left = tile.end_chunk - tile.first_chunk; left > 0; --left) {
      if (kRows > 64 && left == kPrefetchChunks) {
        prefetch_panel(arguments.epilogue, tile.first_row, tile.rows, tile.first_panel + warp);
      }
      const int stage = ring.stage();
      const uint64_t input = first_input + stage * (stages.kInputBytes / 16);
      ring.advance();
#pragma unroll
      for (int step = 0; step < kChunkSteps; ++step) {
        const auto loaded = ahead;
        if (step + 1 < kChunkSteps) {
          ahead = reader.load(step + 1, stage * weight_bytes);
        } else if (left > 1) {
          ring.wait_until_full();
          ahead = reader.load(0, ring.stage() * weight_bytes);
        }
        StepOperands weights;
        reader.template unpack<true>(step, loaded, weights);
        pin(weights);
        begin_wgmma();
#pragma unroll
        for (int half_step = 0; half_step < 2; ++half_step) {
          const int column = step * kStepInputs + half_step * 16;
          const int offset = column / kBoxColumns * stages.kBoxBytes + column % kBoxColumns * 2;
          multiply_add_async<T>(sums[0], weights[0][half_step], input + offset / 16);
          multiply_add_async<T>(sums[1], weights[1][half_step], input + offset / 16);
        }
        commit_wgmma();
        wait_for_wgmma<1>();
        if (step == 0 && previous_stage >= 0) ring.release(previous_stage);
      }
      previous_stage = stage;
    }
    wait_for_wgmma<0>();
    pin(sums);
    ring.release(previous_stage);
    scales.apply(sums);
    if constexpr (kByFma) reader.finish_panel(sums);
  };
  for_each_tile<T, kRows>(arguments, warp, multiply, look_ahead);
}

/// The shortest tile is bound by its instructions, and scaling its few sums takes fewer than scaling the weights. With
/// mma.sync a group's sums are ready at once.
template <typename Reader, int kRows>
__device__ void consume_unscaled(const Arguments& arguments, const Stages<kRows>& stages, StageRing ring, int warp) {
  using T = typename Reader::Element;
  const PackedMatrix& matrix = arguments.matrix;
  Reader reader(opaque(stages.weights(0) + warp * matrix.chunk_bytes()), matrix.group_shift());
  const uint32_t weight_bytes = opaque(stages.weight_bytes);
  const uint32_t first_input = opaque(stages.input(0));
  for_each_tile<T, kRows>(arguments, warp, [&](const Tile& tile, PanelSums<kRows>& sums) {
#pragma unroll 1
    for (int chunk = tile.first_chunk; chunk < tile.end_chunk; ++chunk, ring.advance()) {
      ring.wait_until_full();
      const uint32_t input = first_input + ring.stage() * stages.kInputBytes;
      PanelSums<kRows> unscaled = {};
#pragma unroll
      for (int step = 0; step < kChunkSteps; ++step) {
        StepOperands weights;
        reader.template unpack<false>(step, reader.load(step, ring.stage() * weight_bytes), weights);
#pragma unroll
        for (int half_step = 0; half_step < 2; ++half_step) {
          const int column = step * kStepInputs + half_step * 16;
          mma_accumulate<T, kRows, kBoxRowBytes>(unscaled, weights, half_step,
                                                 input + column / kBoxColumns * stages.kBoxBytes,
                                                 column % kBoxColumns / kVectorValues);
        }
        if (Reader::kIsOneGroup && step + 1 < kChunkSteps) continue;
#pragma unroll
        for (int sum = 0; sum < kRows; ++sum) {
          float& part = unscaled[sum / 4 % 2][sum / 8][sum % 4];
          sums[sum / 4 % 2][sum / 8][sum % 4] += part * reader.scale(sum % 8 / 2);
          part = 0;
        }
      }
      __syncwarp();
      ring.release(ring.stage());
    }
  });
}

/// For up to 8 rows of a matrix in groups of 128.
template <typename T, int kRows>
__device__ void consume_whole_groups(const Arguments& arguments, const Stages<kRows>& stages, StageRing ring,
                                     int warp) {
  const uint32_t first_weights = opaque(stages.weights(0) + warp * arguments.matrix.chunk_bytes());
  const uint32_t weight_bytes = opaque(stages.weight_bytes);
  const uint32_t first_input = opaque(stages.input(0));
  const int own_vector = whole_group_vector(lane_index() / 8);
  for_each_tile<T, kRows>(arguments, warp, [&](const Tile& tile, PanelSums<kRows>& sums) {
#pragma unroll 1
    for (int chunk = tile.first_chunk; chunk < tile.end_chunk; ++chunk, ring.advance()) {
      ring.wait_until_full();
      const uint32_t input = first_input + ring.stage() * stages.kInputBytes;
      multiply_whole_group<T, kRows>(sums, first_weights + ring.stage() * weight_bytes, [&](int step) {
        const int column = step * kStepInputs;
        return input + column / kBoxColumns * stages.kBoxBytes +
               swizzled_offset<kBoxRowBytes>(lane_index() % 8, column % kBoxColumns / kVectorValues + own_vector);
      });
      __syncwarp();
      ring.release(ring.stage());
    }
  });
}

template <typename Reader, int kRows, bool kScalesSums>
__global__ void __launch_bounds__(bounding_threads<Reader>(kRows), 1)
    gemm_kernel(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) std::byte shared[];
  const Stages<kRows> stages{shared_address(shared), arguments.stages,
                             arguments.tile_panels * Tiling::chunk_bytes(arguments.matrix)};
  const StageRing ring(stages.barriers(), stages.count);
  const int warp = warp_index();
  let_next_kernel_start();
  if (threadIdx.x == 0) ring.initialize(arguments.tile_panels);
  __syncthreads();

  if (warp >= arguments.tile_panels) {
    if constexpr (trades_registers(kRows)) give_up_registers<24>();
    if (warp == arguments.tile_panels && elect_one()) produce<Reader>(arguments, stages, ring);
  } else {
    if constexpr (trades_registers(kRows)) take_registers<240>();
    if constexpr (kScalesSums) {
      if (Reader::kIsOneGroup && arguments.rows <= 8) {
        consume_whole_groups<typename Reader::Element>(arguments, stages, ring, warp);
      } else {
        consume_unscaled<Reader, kRows>(arguments, stages, ring, warp);
      }
    } else {
      consume<Reader, kRows>(arguments, stages, ring, warp);
    }
  }
}

template <typename Reader>
inline constexpr bool kReadsInt4 = requires {
  Reader::kIsOneGroup;
};

template <typename Reader, int kRows = Tiling::kMostRows>
auto kernel_for(const Tiling& tiling) -> void (*)(Arguments) {
  if constexpr (kRows == Tiling::kRowStep && kReadsInt4<Reader>) {
    if (tiling.scales_sums) return gemm_kernel<Reader, kRows, true>;
  }
  if constexpr (Tiling::is_common(kRows) || kReadsInt4<Reader>) {
    if (tiling.rows == kRows) return gemm_kernel<Reader, kRows, false>;
  }
  if constexpr (kRows > Tiling::kRowStep) {
    return kernel_for<Reader, kRows - Tiling::kRowStep>(tiling);
  } else {
    return nullptr;
  }
}

template <typename Reader>
void launch(Launcher& launcher, const Tiling& tiling, const LaunchShape& shape, const Arguments& arguments) {
  launcher.launch(kernel_for<Reader>(tiling), shape, arguments);
}

/// Each quantised encoding is compiled in a file of its own, so that they build in parallel.
#define TAILRACE_HOPPER_GEMMS(linkage, Reader, ...)                                                                   \
  linkage template void launch<Reader<half __VA_OPT__(, ) __VA_ARGS__>>(Launcher&, const Tiling&, const LaunchShape&, \
                                                                        const Arguments&);                            \
  linkage template void launch<Reader<bfloat16 __VA_OPT__(, ) __VA_ARGS__>>(Launcher&, const Tiling&,                 \
                                                                            const LaunchShape&, const Arguments&);

}  // namespace tailrace::cuda::hopper_gemm
