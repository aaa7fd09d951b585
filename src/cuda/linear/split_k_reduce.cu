// Adds up a split-K GEMM's partial sums and applies the epilogue. It also serves as the epilogue of cuBLASLt's GEMMs.
#include <algorithm>

#include "cuda/linear/epilogue.cuh"

namespace tailrace::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kMaxRowThreads = 1024;
constexpr int kHeldQuads = 2;
constexpr int kMaxRowBlocks = 4;
constexpr int kNarrowRows = 8;

/// The splits' f32 sums of one quad, added in order.
__device__ __forceinline__ float4 total_of(const SplitKReduce& reduce, int row, int quad) {
  const size_t row_quads = reduce.sums.width / 4;
  const size_t first = row * row_quads + quad;
  // In batches, so that the loads overlap.
  constexpr int kBatch = 8;
  float4 total{};
  for (int split = 0; split < reduce.splits; split += kBatch) {
    float4 parts[kBatch];
#pragma unroll
    for (int index = 0; index < kBatch; ++index) {
      const size_t at = first + (split + index) * row_quads * reduce.epilogue.rows.count;
      parts[index] = split + index < reduce.splits ? static_cast<const float4*>(reduce.sums.data)[at] : float4{};
    }
#pragma unroll
    for (const float4 part : parts) total = total + part;
  }
  return total;
}

template <typename T>
__global__ void __launch_bounds__(kThreads) finish_kernel(const __grid_constant__ SplitKReduce reduce) {
  let_next_kernel_start();
  wait_for_inputs();
  const Epilogue& to = reduce.epilogue;
  const int quad = blockIdx.x * kThreads + threadIdx.x;
  if (!has_output(to, 4 * quad)) return;
  for (int row = blockIdx.y; row < to.rows.count; row += gridDim.y) {
    const QuadStore<T> result(to, row, 4 * quad);
    result.store(total_of(reduce, row, quad));
  }
}

/// For cuBLASLt's 16-bit sums, which are many and never split. A thread has several rows' loads in flight.
template <typename T>
__global__ void __launch_bounds__(kThreads) finish_narrow_kernel(const __grid_constant__ SplitKReduce reduce) {
  let_next_kernel_start();
  wait_for_inputs();
  const Epilogue& to = reduce.epilogue;
  const int output = 4 * (blockIdx.x * kThreads + threadIdx.x);
  if (!has_output(to, output)) return;
  for (int first = blockIdx.y * kNarrowRows; first < to.rows.count; first += gridDim.y * kNarrowRows) {
    uint2 bits[kNarrowRows];
#pragma unroll
    for (int index = 0; index < kNarrowRows; ++index) {
      bits[index] =
          *reinterpret_cast<const uint2*>(element_at<T>(reduce.sums, min(first + index, to.rows.count - 1), output));
    }
    float4 quads[kNarrowRows];
#pragma unroll
    for (int index = 0; index < kNarrowRows; ++index) {
      quads[index] =
          reduce.sums.type == DType::f16 ? unpack_quad<half>(bits[index]) : unpack_quad<bfloat16>(bits[index]);
    }
    store_quads<T, true>(to, quads, [&](int index) {
      return QuadPlace{first + index, output, first + index < to.rows.count};
    });
  }
}

struct NormArguments {
  SplitKReduce reduce;
  const float4* weight;
  float epsilon;
  uint2* normed;
};

/// The sum over the threads of a row's blocks, which are a cluster if there are several.
__device__ __forceinline__ float sum_over_row(float value) {
  __shared__ float of_warps[kMaxRowThreads / kWarpLanes];
  const int warps = blockDim.x / kWarpLanes;
  float* own = of_warps + blockIdx.x * warps + threadIdx.x / kWarpLanes;
  value = warp_sum(value);
  if (gridDim.x == 1) {
    if (lane_index() == 0) *own = value;
    __syncthreads();
  } else {
#if __CUDA_ARCH__ >= 900
    if (lane_index() < gridDim.x) {
      asm volatile(
          "{ .reg .b32 theirs; mapa.shared::cluster.u32 theirs, %0, %1; st.shared::cluster.f32 [theirs], %2; }" ::"r"(
              shared_address(own)),
          "r"(lane_index()), "f"(value)
          : "memory");
    }
    __syncwarp();
    asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
#endif
  }
  return warp_sum(lane_index() < gridDim.x * warps ? of_warps[lane_index()] : 0);
}

/// The blocks along x take one row, and apply the next GEMM's norm to it too.
template <typename T>
__global__ void __launch_bounds__(kMaxRowThreads) finish_norm_kernel(const __grid_constant__ NormArguments arguments) {
  const Epilogue& to = arguments.reduce.epilogue;
  const int row = blockIdx.y;
  const int quads = to.rows.width / 4;
  const auto quad_of = [](int held) {
    return static_cast<int>((held * gridDim.x + blockIdx.x) * blockDim.x + threadIdx.x);
  };
  let_next_kernel_start();
  float4 weighted[kHeldQuads];
#pragma unroll
  for (int held = 0; held < kHeldQuads; ++held) weighted[held] = arguments.weight[min(quad_of(held), quads - 1)];
#if __CUDA_ARCH__ >= 900
  // No block may write to another's shared memory before that one has started.
  if (gridDim.x > 1) asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
#endif
  wait_for_inputs();

  float squares = 0;
  float4 values[kHeldQuads] = {};
#pragma unroll
  for (int held = 0; held < kHeldQuads; ++held) {
    if (quad_of(held) >= quads) continue;
    const float4 old = *reinterpret_cast<const float4*>(element_at<float>(to.rows, row, 4 * quad_of(held)));
    values[held] = total_of(arguments.reduce, row, quad_of(held)) + old;
    squares += sum_of_squares(values[held]);
  }
  const float scale = rsqrtf(sum_over_row(squares) / to.rows.width + arguments.epsilon);
#pragma unroll
  for (int held = 0; held < kHeldQuads; ++held) {
    if (quad_of(held) >= quads) continue;
    *reinterpret_cast<float4*>(element_at<float>(to.rows, row, 4 * quad_of(held))) = values[held];
    arguments.normed[static_cast<size_t>(row) * quads + quad_of(held)] =
        pack_quad<T>(values[held] * scale * weighted[held]);
  }
}

constexpr int kMaxGridRows = 65535;

}  // namespace

void split_k_reduce(Launcher& launcher, const SplitKReduce& reduce) {
  const bool is_narrow = reduce.sums.type != DType::f32;
  const dim3 blocks(ceil_div(reduce.sums.width / 4, kThreads),
                    std::min(ceil_div(reduce.epilogue.rows.count, is_narrow ? kNarrowRows : 1), kMaxGridRows));
  with_type(reduce.compute_type, [&]<typename T>(T) {
    launcher.launch(is_narrow ? finish_narrow_kernel<T> : finish_kernel<T>, {blocks, kThreads}, reduce);
  });
}

bool can_normalize(const SplitKReduce& reduce, const Rows& input, const Norm& norm) {
  const Epilogue& to = reduce.epilogue;
  return to.accumulate && to.takes_bare_sums() && to.stores(input) && input.width <= 4 * kHeldQuads * kMaxRowThreads &&
         input.count <= kMaxGridRows && norm.bias == nullptr;
}

void split_k_reduce_and_normalize(Launcher& launcher, const SplitKReduce& reduce, const Norm& norm,
                                  const Rows& normed) {
  // With few rows, one multiprocessor would take too long to read all of a row's sums.
  const GpuLimits& limits = launcher.limits();
  const bool takes_gemv = normed.count <= limits.multiprocessors;
  const int blocks = limits.hopper && takes_gemv ? kMaxRowBlocks : 1;
  const int row_threads = std::min(ceil_div(normed.width / 4, takes_gemv ? 1 : kHeldQuads), kMaxRowThreads);
  const LaunchShape shape{dim3(blocks, normed.count), round_up(ceil_div(row_threads, blocks), kWarpLanes), 0, blocks};
  with_type(normed.type, [&]<typename T>(T) {
    launcher.launch(finish_norm_kernel<T>, shape,
                    {reduce, quads_of(norm.weight.get()), norm.epsilon, static_cast<uint2*>(normed.data)});
  });
}

}  // namespace tailrace::cuda
