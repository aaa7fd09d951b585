// What surrounds the attention of a latent layer. Before it, one launch takes the queries to the latents' space,
// rotates them and writes the cache. After it, another takes the results to each head's values.
#include <algorithm>

#include "cuda/wide/head_gemm.cuh"
#include "cuda/wide/pages.cuh"

namespace tailrace::cuda {
namespace {

/// A warp rotates so many query heads of a row.
constexpr int kWarpHeads = 8;

struct Arguments {
  WideCall call;
  Rope rope;
  /// The blocks of further heads than it has write the cache and apply RoPE.
  HeadGemm gemm;
  int gemm_heads;
  Rows latents;
  const float* norm;
  float epsilon;
};

template <typename T>
__device__ void cache_latent(const Arguments& arguments, int row) {
  const WideToken<true> token(arguments.call, row);
  const PairTurn turn(arguments.rope, arguments.call.batch, row, lane_index());
  prefetch_to_l2(arguments.norm + kWideValues / kWarpLanes * lane_index());
  wait_for_inputs();
  if (token.is_padding()) return;
  const Rows& latents = arguments.latents;
  const std::ptrdiff_t start = (row + std::ptrdiff_t{1}) * latents.width - kWideValues - kLatentRope;
  const auto value = [&](int index) {
    return latents.type == DType::f32 ? static_cast<const float*>(latents.data)[start + index]
                                      : static_cast<float>(static_cast<const T*>(latents.data)[start + index]);
  };
  float2 pairs[8];
#pragma unroll
  for (int index = 0; index < 8; ++index) {
    const int first = 2 * (index * kWarpLanes + lane_index());
    pairs[index] = {value(first), value(first + 1)};
  }
  float2 turned = turn(value(kWideValues + turn.first), value(kWideValues + turn.second));
  normalize_pairs(pairs, arguments.norm, arguments.epsilon);
  uint32_t rounded[8];
  const bool is_finite = round_value<T>(pairs, rounded);
  std::byte* unit = arguments.call.cache.first(arguments.call.layer.key_unit(0));
#pragma unroll
  for (int index = 0; index < 8; ++index) token.store_pair(unit, index * kWarpLanes + lane_index(), rounded[index]);
  // However RoPE pairs them, the two of a pair become neighbours, as they do in the queries.
  token.store_pair(unit, kWideValues / 2 + lane_index(), is_finite ? pack_pair<T>(turned.x, turned.y) : kNanPair);
  token.clear_rest_of_run(unit);
}

template <typename T>
__device__ void rotate_queries(const Arguments& arguments, int row, int first_head) {
  const HeadGemm& gemm = arguments.gemm;
  const PairTurn turn(arguments.rope, arguments.call.batch, row, lane_index());
  wait_for_inputs();
  float2 turned[kWarpHeads];
#pragma unroll
  for (int index = 0; index < kWarpHeads; ++index) {
    const T* head = gemm.from.head<T>(row, min(first_head + index, arguments.gemm_heads - 1)) + gemm.inputs;
    turned[index] = turn(static_cast<float>(head[turn.first]), static_cast<float>(head[turn.second]));
  }
#pragma unroll
  for (int index = 0; index < kWarpHeads; ++index) {
    if (first_head + index >= arguments.gemm_heads) break;
    reinterpret_cast<uint32_t*>(gemm.to.head<T>(row, first_head + index) + kWideValues)[lane_index()] =
        pack_pair<T>(turned[index].x, turned[index].y);
  }
}

/// With few inputs, the weights leave registers for a second block.
template <typename T, int kMostInputs>
__global__ void __launch_bounds__(HeadGemm::kMostThreads, kWideValues / kMostInputs)
    latent_kernel(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(128) std::byte shared[];
  const HeadGemm& gemm = arguments.gemm;
  let_next_kernel_start();
  const int task = static_cast<int>(blockIdx.y) - arguments.gemm_heads;
  if (task < 0) return multiply_head<T, kMostInputs>(gemm, shared_address(shared));
  const int warps = blockDim.x / kWarpLanes;
  const int first_row = blockIdx.z * gemm.block_rows;
  const int end_row = min(first_row + gemm.block_rows, gemm.rows);
  for (int row = first_row + blockIdx.x * warps + warp_index(); row < end_row; row += gridDim.x * warps) {
    if (task == 0) {
      cache_latent<T>(arguments, row);
    } else {
      rotate_queries<T>(arguments, row, (task - 1) * kWarpHeads);
    }
  }
}

HeadGemm describe_gemm(const LatentLayer::Matrices& matrices, const HeadRows& from, const HeadRows& to, int rows) {
  const PackedMatrix& first = packed_of(*matrices.front());
  return {first.weights, head_bytes_of(matrices), first.inputs, first.outputs, from, to, rows};
}

void launch(Launcher& launcher, Arguments arguments, int other_tasks) {
  constexpr int kFewRows = 256;
  constexpr int kMostStageRows = 64;
  HeadGemm& gemm = arguments.gemm;
  // Few rows take small blocks, so that all the multiprocessors fetch weights.
  const int threads = gemm.rows <= kFewRows ? HeadGemm::kMostThreads / 2 : HeadGemm::kMostThreads;
  const int columns = ceil_div(gemm.outputs, threads / kWarpLanes * HeadGemm::kWarpOutputs);
  const int tasks = arguments.gemm_heads + other_tasks;
  const bool is_narrow = gemm.inputs <= kWideValues / 2;
  // A block that has a multiprocessor to itself cannot hide the loading of its weights, so it loads them once.
  const int blocks_each = gemm.rows <= kFewRows ? 2 : is_narrow ? 4 : 1;
  const int row_blocks = std::max(1, blocks_each * launcher.limits().multiprocessors / (columns * tasks));
  gemm.block_rows = round_up(ceil_div(gemm.rows, row_blocks), HeadGemm::kTileRows);
  const int fitting_rows =
      launcher.limits().shared_bytes_each(is_narrow ? 2 : 1) / kMaxCopyStages / gemm.staged_row_bytes();
  gemm.stage_rows =
      std::min({fitting_rows, gemm.block_rows, kMostStageRows}) / HeadGemm::kTileRows * HeadGemm::kTileRows;
  const int tiles = ceil_div(gemm.block_rows, gemm.stage_rows);
  with_type(arguments.call.type, [&]<typename T>(T) {
    launcher.launch(is_narrow ? latent_kernel<T, kWideValues / 2> : latent_kernel<T, kWideValues>,
                    {dim3(columns, tasks, ceil_div(gemm.rows, gemm.block_rows)), threads,
                     std::min(tiles, kMaxCopyStages) * gemm.stage_bytes()},
                    arguments);
  });
}

struct LeadingCopy {
  Rows input;
  Rows output;
};

__global__ void copy_leading_kernel(const LeadingCopy copy) {
  let_next_kernel_start();
  const std::size_t row = blockIdx.x;
  const auto* from = static_cast<const float4*>(copy.input.data) + row * (copy.input.width / 4);
  auto* to = static_cast<float4*>(copy.output.data) + row * (copy.output.width / 4);
  wait_for_inputs();
  for (int quad = threadIdx.x; quad < copy.output.width / 4; quad += blockDim.x) to[quad] = from[quad];
}

}  // namespace

void prepare_latents(Launcher& launcher, const WideCall& call, const LatentLayer& layer, const Rope& rope,
                     const Rows& queries, const Rows& latents) {
  const int heads = queries.count == 0 ? 0 : layer.query_heads;
  const HeadGemm gemm = describe_gemm(layer.key_ups, {queries.data, queries.width, layer.plain_dim() + kLatentRope},
                                      call.queries, latents.count);
  launch(launcher, {call, rope, gemm, heads, latents, values_of(layer.norm.weight.get()), layer.norm.epsilon},
         1 + ceil_div(heads, kWarpHeads));
}

void project_values(Launcher& launcher, const WideCall& call, const LatentLayer& layer, const Rows& output) {
  const HeadRows to{output.data, output.width, output.width / layer.query_heads};
  launch(launcher, {call, {}, describe_gemm(layer.value_ups, call.output, to, output.count), layer.query_heads}, 0);
}

void copy_leading_columns(Launcher& launcher, const Rows& input, const Rows& output) {
  launcher.launch(copy_leading_kernel, {dim3(input.count), 256}, {input, output});
}

}  // namespace tailrace::cuda
