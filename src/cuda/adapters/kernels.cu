#include <algorithm>

#include "cuda/adapters/kernels.h"
#include "cuda/block.cuh"

namespace tailrace::cuda {
namespace {

constexpr int kSortThreads = 1024;
static_assert(kFirstLora == 1 && kMaxLoras < kSortThreads);

constexpr int kThreads = kBandSums;
constexpr int kResidentBlocks = 3;
constexpr int kWarps = kThreads / kWarpLanes;
/// Four lanes take this many inputs, or outputs, at a time: a vector each.
constexpr int kStrip = 4 * kVectorValues;
constexpr int kWarpStrips = kLoraSplitInputs / kWarps / kStrip;
/// A lora_b warp holds the weights of this many pairs of a strip and a band.
constexpr int kHeldPieces = 4;

struct SortArguments {
  const BatchRow* rows;
  int count;
  LoraPlan plan;
};

/// The first block sorts, with a thread for each slot. A row's place among its slot's tiles varies, and changes none of
/// its bits. Each further block clears one tile's tags.
__global__ void __launch_bounds__(kSortThreads) sort_kernel(const SortArguments arguments) {
  __shared__ int places[kSortThreads];
  LoraTile* tiles = arguments.plan.tiles;
  const int slot = threadIdx.x;
  const auto next_place = [&](int row) { return atomicAdd(&places[max(arguments.rows[row].adapter, 0)], 1); };
  places[slot] = 0;
  wait_for_inputs();
  if (blockIdx.x > 0) {
    TaggedSum* sums = arguments.plan.partial_sums + (blockIdx.x - 1) * arguments.plan.tile_sums;
    for (size_t index = threadIdx.x; index < arguments.plan.tile_sums; index += kSortThreads) sums[index] = {};
    return;
  }
  for (int tag = threadIdx.x; tag < 2 * arguments.plan.tags; tag += kSortThreads) arguments.plan.started[tag] = 0;
  __syncthreads();
  for (int row = threadIdx.x; row < arguments.count; row += kSortThreads) next_place(row);
  __syncthreads();
  const int own_rows = places[slot];
  const int own_tiles = ceil_div(own_rows, kLoraTileRows);
  const BlockScan<int> scan = block_scan(own_tiles);
  places[slot] = scan.before * kLoraTileRows;
  for (int tile = 0; tile < own_tiles; ++tile) tiles[scan.before + tile].slot = slot;
  for (int place = own_rows; place < own_tiles * kLoraTileRows; ++place) {
    tiles[scan.before + own_tiles - 1].rows[place % kLoraTileRows] = -1;
  }
  for (int tile = scan.total + threadIdx.x; tile < arguments.plan.tile_count; tile += kSortThreads) {
    tiles[tile].slot = -1;
  }
  __syncthreads();
  for (int row = threadIdx.x; row < arguments.count; row += kSortThreads) {
    const int place = next_place(row);
    tiles[place / kLoraTileRows].rows[place % kLoraTileRows] = row;
  }
}

// These are volatile so that they keep their order, and their side of `wait_for_inputs`.

__device__ __forceinline__ void fetch_weights(uint4& value, const void* address) {
  asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "l"(address));
}

__device__ __forceinline__ void fetch_weights(uint2& value, const void* address) {
  asm volatile("ld.global.v2.u32 {%0, %1}, [%2];" : "=r"(value.x), "=r"(value.y) : "l"(address));
}

__device__ __forceinline__ void fetch_values(uint4& value, const void* address) {
  asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "l"(address));
}

__device__ __forceinline__ TaggedSum poll(const TaggedSum* address) {
  uint64_t bits;
  asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(bits) : "l"(address));
  return bits_as<TaggedSum>(bits);
}

__device__ __forceinline__ void publish(TaggedSum* address, TaggedSum sum) {
  asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" ::"l"(address), "l"(bits_as<uint64_t>(sum)) : "memory");
}

/// The block's threads bring one of `shares` parts of some bytes into L2.
__device__ __forceinline__ void prefetch_share(const std::byte* start, size_t bytes, int share, int shares) {
  constexpr int kLineBytes = 128;
  for (size_t at = (share * kThreads + threadIdx.x) * kLineBytes; at < bytes; at += shares * kThreads * kLineBytes) {
    prefetch_to_l2(start + at);
  }
}

/// The rows that a lane meets in an MMA's A operand and in its sums, then the row whose partial sum the thread
/// handles. Each may be -1.
struct ThreadRows {
  int of_lane[2];
  int of_thread;

  __device__ explicit ThreadRows(const LoraTile& tile)
      : of_lane{tile.rows[lane_index() / 4], tile.rows[lane_index() / 4 + 8]},
        of_thread(tile.rows[threadIdx.x / kBandRanks]) {}
};

struct Arguments {
  LoraPlan plan;
  LoraShape lora;
  const void* input;
  Rows output;
  Rows further_output;
  int lora_a_blocks;
  /// For each tile.
  int lora_b_blocks;
  bool draws_numbers;
};

/// A block takes one split-K part of one band. Rows and weights go straight to the tensor cores, which permutes the
/// inputs of both alike.
template <typename T>
__device__ __forceinline__ void apply_lora_a(const Arguments& arguments, unsigned block, float (*of_warps)[kBandSums]) {
  const LoraShape& lora = arguments.lora;
  const int split = block % lora.splits();
  const int band = block / lora.splits() % lora.bands;
  const int part = block / (lora.splits() * lora.bands) % lora.parts;
  const int tile_index = block / (lora.splits() * lora.bands * lora.parts);
  const LoraTile& tile = arguments.plan.tiles[tile_index];
  const int slot = tile.slot;
  const bool is_first_of_slot = tile_index == 0 || arguments.plan.tiles[tile_index - 1].slot != slot;
  const ThreadRows rows(tile);
  const LoraWeights term = lora.terms[max(slot, 0) * lora.parts + part];
  if (band * kBandRanks >= term.rank) return;

  const int warp = threadIdx.x / kWarpLanes;
  const int lane = lane_index();
  const int first_input = split * kLoraSplitInputs + warp * kWarpStrips * kStrip + lane % 4 * kVectorValues;
  const auto for_each_vector = [&](const void* matrix, int row, bool has_row, auto load) {
    const T* start = static_cast<const T*>(matrix) + static_cast<size_t>(max(row, 0)) * lora.inputs + first_input;
#pragma unroll
    for (int strip = 0; strip < kWarpStrips; ++strip) {
      if (has_row && first_input + strip * kStrip < lora.inputs) load(strip, start + strip * kStrip);
    }
  };
  uint4 weights[2][kWarpStrips] = {};
  uint4 values[2][kWarpStrips] = {};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int rank = band * kBandRanks + half * 8 + lane / 4;
    for_each_vector(term.lora_a, rank, rank < term.rank,
                    [&](int strip, const T* at) { fetch_weights(weights[half][strip], at); });
  }
  // Prefetches lora_b, because its blocks may not be scheduled until the GEMM ahead has ended.
  if (is_first_of_slot) {
    const size_t bytes = sizeof(T) * lora.part_outputs[part] * round_up(term.rank, kVectorValues);
    prefetch_share(term.lora_b, bytes, band * lora.splits() + split, ceil_div(term.rank, kBandRanks) * lora.splits());
  }
  wait_for_inputs();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    for_each_vector(arguments.input, rows.of_lane[half], rows.of_lane[half] >= 0,
                    [&](int strip, const T* at) { fetch_values(values[half][strip], at); });
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float sums[4] = {};
#pragma unroll
    for (int strip = 0; strip < kWarpStrips; ++strip) {
      const uint4 upper = values[0][strip];
      const uint4 lower = values[1][strip];
      const uint4 weight = weights[half][strip];
      multiply_add<T>(sums, {upper.x, lower.x, upper.y, lower.y}, weight.x, weight.y);
      multiply_add<T>(sums, {upper.z, lower.z, upper.w, lower.w}, weight.z, weight.w);
    }
    float* own = &of_warps[warp][lane / 4 * kBandRanks + half * 8 + lane % 4 * 2];
    *reinterpret_cast<float2*>(own) = {sums[0], sums[1]};
    *reinterpret_cast<float2*>(own + 8 * kBandRanks) = {sums[2], sums[3]};
  }
  __syncthreads();
  if (rows.of_thread < 0) return;
  float total = 0;
#pragma unroll
  for (int other = 0; other < kWarps; ++other) total += of_warps[other][threadIdx.x];
  publish(arguments.plan.partial_sums + static_cast<size_t>(block) * kBandSums + threadIdx.x, {total, lora.tag});
}

/// Waits for the partial sums, kBatch at a time. Leaves the tile's lora_a outputs in `low_rank`, as [bands,
/// kLoraTileRows, kBandRanks].
template <typename T, int kBatch>
__device__ __forceinline__ void add_up_splits(const LoraShape& lora, const TaggedSum* partial_sums, int bands,
                                              bool has_row, T* low_rank) {
  const int splits = lora.splits();
#pragma unroll 1
  for (int band = 0; band < bands; ++band) {
    float total = 0;
#pragma unroll 1
    for (int first = 0; has_row && first < splits; first += kBatch) {
      const TaggedSum* sums = partial_sums + (band * splits + first) * kBandSums + threadIdx.x;
      TaggedSum parts[kBatch];
      for (bool complete = false; !complete;) {
#pragma unroll
        for (int index = 0; index < kBatch; ++index) {
          parts[index] = first + index < splits ? poll(sums + index * kBandSums) : TaggedSum{0, lora.tag};
        }
        complete = true;
#pragma unroll
        for (const TaggedSum& part : parts) complete &= part.tag == lora.tag;
      }
#pragma unroll
      for (const TaggedSum& part : parts) total += part.value;
    }
    low_rank[band * kBandSums + threadIdx.x] = static_cast<T>(total);
  }
  __syncthreads();
}

/// A lane's weights for one strip and one band. Its MMA j takes the strip's outputs in an order that gives the lane
/// pair j of eight adjacent ones.
struct Piece {
  uint2 weights[4] = {};

  __device__ __forceinline__ void fetch(const LoraWeights& term, int first_output, int outputs, int band) {
    const int lane = lane_index();
    const int pitch = round_up(term.rank, kVectorValues);
    const int rank = band * kBandRanks + lane % 4 * 4;
    if (first_output >= outputs || rank >= pitch) return;
    const size_t output = first_output + lane / 8 * 8 + lane / 4 % 2;
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      fetch_weights(weights[pair], term.lora_b + ((output + 2 * pair) * pitch + rank) * 2);
    }
  }

  template <typename T>
  __device__ __forceinline__ void multiply(float (&sums)[4][4], const T* low_rank, int band) const {
    const uint2* quads = reinterpret_cast<const uint2*>(low_rank + band * kBandSums) + lane_index();
    const uint2 upper = quads[0];
    const uint2 lower = quads[kWarpLanes];
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      multiply_add<T>(sums[pair], {upper.x, lower.x, upper.y, lower.y}, weights[pair].x, weights[pair].y);
    }
  }
};

/// A warp takes kStrips strips of one part's outputs. With kAdds the output is f32.
template <typename T, int kStrips, bool kAdds>
__device__ __forceinline__ void apply_lora_b(const Arguments& arguments, int block, T* low_rank) {
  // GEMMs that accumulate have the most splits, and need registers for those and for the old values.
  constexpr int kHeldBands = kAdds ? 2 : kHeldPieces / kStrips;
  constexpr int kPolledSplits = kAdds ? 14 : 8;
  constexpr int kBlockOutputs = kWarps * kStrips * kStrip;
  static_assert(!kAdds || kStrips == 1);
  const LoraShape& lora = arguments.lora;
  const int tile_index = block / arguments.lora_b_blocks;
  const LoraTile& tile = arguments.plan.tiles[tile_index];
  const int slot = tile.slot;
  const ThreadRows rows(tile);
  block %= arguments.lora_b_blocks;
  int part = 0;
  int part_start = 0;
  for (; block * kBlockOutputs >= lora.part_outputs[part]; ++part) {
    block -= ceil_div(lora.part_outputs[part], kBlockOutputs);
    part_start += lora.part_outputs[part];
  }
  const LoraWeights term = lora.terms[max(slot, 0) * lora.parts + part];
  if (slot < 0 || (kAdds && term.rank == 0)) return;

  const int outputs = lora.part_outputs[part];
  const int first_output = block * kBlockOutputs + threadIdx.x / kWarpLanes * kStrips * kStrip;
  const int bands = ceil_div(term.rank, kBandRanks);
  Piece held[kStrips][kHeldBands];
#pragma unroll
  for (int index = 0; index < kStrips * kHeldBands; ++index) {
    const int strip = index / kHeldBands;
    held[strip][index % kHeldBands].fetch(term, first_output + strip * kStrip, outputs, index % kHeldBands);
  }
  // Null where the lane has nothing to store.
  const auto place_of = [&](int strip, int half) -> std::conditional_t<kAdds, float, T>* {
    const int output = first_output + strip * kStrip + lane_index() % 4 * kVectorValues;
    if (output >= outputs || rows.of_lane[half] < 0) return nullptr;
    const int width = arguments.output.width;
    const int column = part_start + output;
    void* start = column < width ? arguments.output.data : arguments.further_output.data;
    return static_cast<std::conditional_t<kAdds, float, T>*>(start) + static_cast<size_t>(rows.of_lane[half]) * width +
           (column < width ? column : column - width);
  };
  wait_for_inputs();
  float4 old[2][2] = {};
  if constexpr (kAdds) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (const auto* quads = reinterpret_cast<const float4*>(place_of(0, half))) {
        old[half][0] = __ldcg(quads);
        old[half][1] = __ldcg(quads + 1);
      }
    }
  }
  add_up_splits<T, kPolledSplits>(lora, arguments.plan.partial_sums + lora.sums_before(tile_index, part, 0), bands,
                                  rows.of_thread >= 0, low_rank);

#pragma unroll
  for (int strip = 0; strip < kStrips; ++strip) {
    float sums[4][4] = {};
#pragma unroll
    for (int band = 0; band < kHeldBands; ++band) {
      if (band < bands) held[strip][band].multiply(sums, low_rank, band);
    }
    if constexpr (kStrips == 1) {
#pragma unroll 2
      for (int band = kHeldBands; band < bands; ++band) {
        Piece piece;
        piece.fetch(term, first_output, outputs, band);
        piece.multiply(sums, low_rank, band);
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      auto* place = place_of(strip, half);
      if (place == nullptr) continue;
      const auto quad = [&](int pair) {
        return float4{sums[pair][2 * half], sums[pair][2 * half + 1], sums[pair + 1][2 * half],
                      sums[pair + 1][2 * half + 1]} *
               term.scale;
      };
      if constexpr (kAdds) {
        reinterpret_cast<float4*>(place)[0] = old[half][0] + quad(0);
        reinterpret_cast<float4*>(place)[1] = old[half][1] + quad(2);
      } else {
        const uint2 low = pack_quad<T>(quad(0));
        const uint2 high = pack_quad<T>(quad(2));
        *reinterpret_cast<uint4*>(place) = {low.x, low.y, high.x, high.y};
      }
    }
  }
}

template <typename T, int kStrips, bool kAdds>
__global__ void __launch_bounds__(kThreads, kResidentBlocks) adapt_kernel(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(16) std::byte shared[];
  let_next_kernel_start();
  // Idle blocks exit at once, so this one also keeps the launch from ending before the kernel ahead.
  if (blockIdx.x == 0) {
    if (threadIdx.x > 0) return;
    wait_for_inputs();
    asm volatile("st.release.gpu.global.b32 [%0], 1;" ::"l"(arguments.plan.input_signal(arguments.lora.tag))
                 : "memory");
    return;
  }
  int block = static_cast<int>(blockIdx.x) - 1;
  if (arguments.draws_numbers) {
    // Only this launch uses the count, and the sort that cleared it has ended, so there is nothing to wait for.
    __shared__ int drawn;
    if (threadIdx.x == 0) drawn = atomicAdd(arguments.plan.started + arguments.lora.tag, 1);
    __syncthreads();
    block = drawn;
  }
  if (block < arguments.lora_a_blocks) {
    apply_lora_a<T>(arguments, block, reinterpret_cast<float(*)[kBandSums]>(shared));
  } else {
    apply_lora_b<T, kStrips, kAdds>(arguments, block - arguments.lora_a_blocks, reinterpret_cast<T*>(shared));
  }
}

}  // namespace

void sort_into_tiles(Launcher& launcher, const BatchRow* rows, int count, const LoraPlan& plan) {
  launcher.launch(sort_kernel, {dim3(1 + plan.tile_count), kSortThreads}, {rows, count, plan});
  launcher.separate();
}

void adapt_tiles(Launcher& launcher, const LoraPlan& plan, const LoraShape& lora, const Rows& input, const Rows& output,
                 const Rows& further_output) {
  const bool adds = output.type == DType::f32;
  const int strips = adds || lora.bands > 2 ? 1 : kHeldPieces / lora.bands;
  const int lora_a_blocks = plan.tile_count * lora.parts * lora.bands * lora.splits();
  int lora_b_blocks = 0;
  for (const int outputs : lora.part_outputs) lora_b_blocks += ceil_div(outputs, kWarps * strips * kStrip);
  // Most of this kernel's loads come early, so a GEMM after it may fetch as much as it would without it.
  const LaunchShape shape{.blocks = dim3(1 + lora_a_blocks + plan.tile_count * lora_b_blocks),
                          .threads = kThreads,
                          .shared_bytes = kBandSums * std::max(kWarps * 4, lora.bands * 2),
                          .is_gemm = adds && launcher.follows_gemm()};
  const GpuLimits& limits = launcher.limits();
  const bool fits = shape.shared_bytes <= limits.shared_bytes_each(kResidentBlocks);
  const bool draws_numbers = !fits || plan.tile_count * lora_b_blocks >= limits.multiprocessors * kResidentBlocks;
  with_type(lora.compute_type, [&]<typename T>(T) {
    const auto kernel = adds          ? adapt_kernel<T, 1, true>
                        : strips == 1 ? adapt_kernel<T, 1, false>
                        : strips == 2 ? adapt_kernel<T, 2, false>
                                      : adapt_kernel<T, 4, false>;
    launcher.launch(kernel, shape,
                    {plan, lora, input.data, output, further_output, lora_a_blocks, lora_b_blocks, draws_numbers});
  });
}

}  // namespace tailrace::cuda
