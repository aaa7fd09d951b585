// Unmasked attention within spans of rows, which are a picture's windows or all of it, by mma.sync. A block takes up to
// 128 queries of one span and one head, 32 to a warp, and goes through the keys 64 at a time.
//
// Heads of 80 do not suit the decoder's swizzled tiles. Here a head's row in shared memory has one spare vector, and
// that odd pitch keeps `load_matrices` free of bank conflicts.
#include <algorithm>

#include "cuda/attention/softmax.cuh"
#include "cuda/vision/grid_kernels.h"

namespace tailrace::cuda {
namespace {

constexpr int kSets = 2;
constexpr int kWarpQueries = 16 * kSets;
constexpr int kMaxWarps = 4;
constexpr int kKeys = 64;

/// Spans of one length, which follow one another.
struct SpanRun {
  int first_row;
  int tokens;
  int blocks_each;
  /// Its blocks end here, along the launch's x.
  int end_block;
};

struct Arguments {
  Rows qkv;
  Rows output;
  SpanRun runs[PatchGrid::kRuns];
};

template <int kHeadSize>
struct HeadTile {
  static constexpr int kVectors = kHeadSize / kVectorValues;
  static constexpr int kPitch = (kVectors + 1) * 16;

  uint32_t address;

  __device__ uint32_t at(int row, int vector) const { return address + row * kPitch + vector * 16; }

  /// Starts the copy of `rows` heads, `stride` vectors apart. Those past the first `present` repeat the last of them.
  __device__ __forceinline__ void fetch(const uint4* heads, int stride, int rows, int present) const {
    // Two threads share a row, so that each pair of copies fills one sector.
    for (int row = threadIdx.x / 2; row < rows; row += blockDim.x / 2) {
      const uint4* source = heads + min(row, present - 1) * stride + threadIdx.x % 2;
      const uint32_t destination = at(row, threadIdx.x % 2);
#pragma unroll
      for (int vector = 0; vector < kVectors; vector += 2) copy_async(destination + vector * 16, source + vector);
    }
    commit_copies();
  }
};

template <typename T, int kHeadSize>
__device__ __forceinline__ void score(Scores<kKeys> (&scores)[kSets], HeadTile<kHeadSize> queries,
                                      HeadTile<kHeadSize> keys) {
  const int lane = lane_index();
#pragma unroll
  for (int vector = 0; vector < queries.kVectors; vector += 2) {
    uint4 operands[kSets];
#pragma unroll
    for (int set = 0; set < kSets; ++set) {
      operands[set] = load_matrices(queries.at(16 * set + lane % 16, vector + lane / 16));
    }
#pragma unroll
    for (int tile = 0; tile < kKeys / 8; tile += 2) {
      const uint4 key = load_matrices(keys.at(8 * (tile + lane / 16) + lane % 8, vector + lane / 8 % 2));
#pragma unroll
      for (int set = 0; set < kSets; ++set) {
        multiply_add<T>(scores[set][tile], operands[set], key.x, key.y);
        multiply_add<T>(scores[set][tile + 1], operands[set], key.z, key.w);
      }
    }
  }
}

template <typename T, int kHeadSize>
__device__ __forceinline__ void mix(RunningAttention<kHeadSize> (&running)[kSets],
                                    const Scores<kKeys> (&weights)[kSets], HeadTile<kHeadSize> values) {
  const int lane = lane_index();
#pragma unroll
  for (int step = 0; step < kKeys / 16; ++step) {
    const uint4 operands[kSets] = {weights_operand<T, kKeys>(weights[0], step),
                                   weights_operand<T, kKeys>(weights[1], step)};
#pragma unroll
    for (int vector = 0; vector < values.kVectors; vector += 2) {
      const uint4 value = load_matrices_transposed(values.at(16 * step + lane % 16, vector + lane / 16));
#pragma unroll
      for (int set = 0; set < kSets; ++set) {
        multiply_add<T>(running[set].output[vector], operands[set], value.x, value.y);
        multiply_add<T>(running[set].output[vector + 1], operands[set], value.z, value.w);
      }
    }
  }
}

/// A warp's first `rows` results pass through its queries' memory, so that whole sectors are written.
template <typename T, int kHeadSize>
__device__ __forceinline__ void write_results(const RunningAttention<kHeadSize> (&running)[kSets], std::byte* staging,
                                              uint4* heads, int stride, int rows) {
  using Tile = HeadTile<kHeadSize>;
  const int lane = lane_index();
  __syncwarp();
#pragma unroll
  for (int eighth = 0; eighth < 2 * kSets; ++eighth) {
    const int query = eighth % 2;
    const float share = 1 / running[eighth / 2].total_weight(query);
    auto* words = reinterpret_cast<uint32_t*>(staging + (8 * eighth + lane / 4) * Tile::kPitch) + lane % 4;
#pragma unroll
    for (int vector = 0; vector < Tile::kVectors; ++vector) {
      const float(&sums)[4] = running[eighth / 2].output[vector];
      words[4 * vector] = pack_pair<T>(sums[2 * query] * share, sums[2 * query + 1] * share);
    }
  }
  __syncwarp();
  for (int index = lane; index < min(rows, kWarpQueries) * Tile::kVectors; index += kWarpLanes) {
    const int row = index / Tile::kVectors;
    const int vector = index % Tile::kVectors;
    heads[row * stride + vector] = reinterpret_cast<const uint4*>(staging + row * Tile::kPitch)[vector];
  }
}

template <typename T, int kHeadSize>
__global__ void __launch_bounds__(kMaxWarps* kWarpLanes, 2) span_kernel(const __grid_constant__ Arguments arguments) {
  using Tile = HeadTile<kHeadSize>;
  extern __shared__ __align__(16) std::byte shared[];
  int run_index = 0;
  while (blockIdx.x >= arguments.runs[run_index].end_block) ++run_index;
  const SpanRun run = arguments.runs[run_index];
  const int block = blockIdx.x - (run_index == 0 ? 0 : arguments.runs[run_index - 1].end_block);
  const int block_queries = blockDim.x / kWarpLanes * kWarpQueries;
  const int first_query = block % run.blocks_each * block_queries;
  const size_t first_row = run.first_row + block / run.blocks_each * run.tokens;

  // All in vectors.
  const int width = arguments.output.width / kVectorValues;
  const int stride = 3 * width;
  const int column = blockIdx.y * Tile::kVectors;
  const uint4* span = static_cast<const uint4*>(arguments.qkv.data) + first_row * stride + column;
  const auto heads_from = [&](int token) { return span + static_cast<size_t>(token) * stride; };

  const Tile keys{shared_address(shared)};
  const Tile values{keys.at(kKeys, 0)};
  const Tile queries{values.at(kKeys, 0)};
  const int own_query = warp_index() * kWarpQueries;
  wait_for_inputs();
  queries.fetch(heads_from(first_query), stride, block_queries, run.tokens - first_query);
  keys.fetch(heads_from(0) + width, stride, kKeys, run.tokens);

  RunningAttention<kHeadSize> running[kSets];
  for (int first_key = 0; first_key < run.tokens; first_key += kKeys) {
    const int left = run.tokens - first_key;
    wait_for_copies<0>();
    __syncthreads();
    values.fetch(heads_from(first_key) + 2 * width, stride, kKeys, left);
    Scores<kKeys> scores[kSets] = {};
    score<T>(scores, Tile{queries.at(own_query, 0)}, keys);
#pragma unroll
    for (int set = 0; set < kSets; ++set) {
      if (left < kKeys) mask_scores<kKeys>(scores[set], {left, left});
      running[set].template weigh<kKeys>(scores[set]);
      running[set].rescale_output();
    }

    wait_for_copies<0>();
    __syncthreads();
    if (left > kKeys) keys.fetch(heads_from(first_key + kKeys) + width, stride, kKeys, left - kKeys);
    mix<T>(running, scores, values);
  }

  uint4* output = static_cast<uint4*>(arguments.output.data) + (first_row + first_query + own_query) * width + column;
  write_results<T>(running, shared + (2 * kKeys + own_query) * Tile::kPitch, output, width,
                   run.tokens - first_query - own_query);
}

}  // namespace

void attend_grid(Launcher& launcher, const Rows& qkv, const GridAttention& attention, const Rows& output) {
  PatchGrid spans = attention.grid;
  if (!attention.windowed) spans.window = 0;
  const auto tokens_of = [&](const WindowRun& run) { return run.width * run.height * spans.feature_patches(); };
  int warps = 1;
  for (int index = 0; index < PatchGrid::kRuns; ++index) {
    const WindowRun run = spans.run(index);
    if (run.windows > 0) warps = std::clamp(ceil_div(tokens_of(run), kWarpQueries), warps, kMaxWarps);
  }
  Arguments arguments{qkv, output};
  int blocks = 0;
  for (int index = 0; index < PatchGrid::kRuns; ++index) {
    const WindowRun run = spans.run(index);
    const int tokens = run.windows > 0 ? tokens_of(run) : 0;
    const int blocks_each = ceil_div(tokens, warps * kWarpQueries);
    blocks += run.windows * blocks_each;
    arguments.runs[index] = {run.first * spans.feature_patches(), tokens, blocks_each, blocks};
  }

  const auto launch = [&]<typename T, int kHeadSize>(T, std::integral_constant<int, kHeadSize>) {
    const int shared_bytes = (2 * kKeys + warps * kWarpQueries) * HeadTile<kHeadSize>::kPitch;
    launcher.launch(span_kernel<T, kHeadSize>, {dim3(blocks, attention.heads), warps * kWarpLanes, shared_bytes},
                    arguments);
  };
  const int head_size = output.width / attention.heads;
  with_type(qkv.type, [&](auto type) {
    if (head_size == 64) {
      launch(type, std::integral_constant<int, 64>{});
    } else if (head_size == 80) {
      launch(type, std::integral_constant<int, 80>{});
    } else {
      launch(type, std::integral_constant<int, 128>{});
    }
  });
}

}  // namespace tailrace::cuda
