// Joins the partial results of queries whose keys were split among blocks.
#include "cuda/attention/softmax.cuh"
#include "cuda/wide/kernels.h"

namespace tailrace::cuda {
namespace {

constexpr int kThreads = 256;
/// The loads that a thread has in flight.
constexpr int kBatch = 4;

struct Merged {
  float4 sums = {};
  float largest = kNoScore;
  float weight = 0;

  __device__ void add(const Merged& more) {
    const SpanMerge merge(largest, more.largest);
    sums = {merge(sums.x, more.sums.x), merge(sums.y, more.sums.y), merge(sums.z, more.sums.z),
            merge(sums.w, more.sums.w)};
    weight = merge(weight, more.weight);
    largest = merge.largest;
  }
};

/// A block takes some of one query's columns, and its teams of threads take the parts in turn.
template <typename T>
__global__ void __launch_bounds__(kThreads) merge_kernel(const __grid_constant__ WideCall call) {
  __shared__ __align__(16) std::byte shared[kThreads * sizeof(Merged)];
  auto* of_threads = reinterpret_cast<Merged*>(shared);
  const int team_threads = kWideValues / 4 / gridDim.y;
  const int teams = kThreads / team_threads;
  const int column = 4 * (blockIdx.y * team_threads + threadIdx.x % team_threads);
  let_next_kernel_start();
  wait_for_inputs();
  const WideSplit split = call.scratch.splits[blockIdx.x];
  if (split.parts == 1) return;

  Merged own;
  for (int first = threadIdx.x / team_threads; first < split.parts; first += kBatch * teams) {
    Merged parts[kBatch];
#pragma unroll
    for (int index = 0; index < kBatch; ++index) {
      if (first + index * teams >= split.parts) continue;
      const float* row = call.scratch.partial(split.row_of(first + index * teams));
      const float2 scores = *reinterpret_cast<const float2*>(row + kWideValues);
      parts[index] = {*reinterpret_cast<const float4*>(row + column), scores.x, scores.y};
    }
#pragma unroll
    for (const Merged& part : parts) own.add(part);
  }
  of_threads[threadIdx.x] = own;
  __syncthreads();
  if (threadIdx.x >= team_threads) return;
  for (int team = 1; team < teams; ++team) own.add(of_threads[team * team_threads + threadIdx.x]);
  const int heads = call.layer.query_heads;
  *reinterpret_cast<uint2*>(call.output.head<T>(blockIdx.x / heads, blockIdx.x % heads) + column) =
      pack_quad<T>(own.sums * (1 / own.weight));
}

}  // namespace

void merge_wide_parts(Launcher& launcher, const WideCall& call, int rows) {
  const int queries = rows * call.layer.query_heads;
  const int slices = queries <= launcher.limits().multiprocessors ? 4 : 1;
  with_type(call.type, [&]<typename T>(T) {
    launcher.launch(merge_kernel<T>, {dim3(queries, slices), kThreads}, call);
  });
}

}  // namespace tailrace::cuda
