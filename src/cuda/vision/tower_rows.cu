// The ops of GridOps that need no grid. A block takes one row.
#include "cuda/primitives.cuh"
#include "cuda/rows/quads.cuh"
#include "cuda/sizes/packed.h"
#include "cuda/vision/grid_ops.h"

namespace tailrace::cuda {
namespace {

constexpr int kRowThreads = 256;
/// Each holds two quads of a head, which has 128 values at most.
constexpr int kHeadLanes = 16;

template <typename Function>
__device__ __forceinline__ float4 map_quad(float4 quad, Function function) {
  return {function(quad.x), function(quad.y), function(quad.z), function(quad.w)};
}

struct HeadArguments {
  Rows qkv;
  int heads;
  int head_quads;
  float dimensions;
  float epsilon;
  const float4* query_weight;
  const float4* key_weight;
};

template <typename T>
__global__ void __launch_bounds__(kRowThreads) normalize_heads_kernel(const HeadArguments arguments) {
  let_next_kernel_start();
  wait_for_inputs();
  const RowQuads<T> row(arguments.qkv, blockIdx.x);
  const int quad = 2 * (threadIdx.x % kHeadLanes);
  // All lanes take every turn, for the shuffles.
  for (int first = 0; first < 3 * arguments.heads; first += kRowThreads / kHeadLanes) {
    const int head = first + threadIdx.x / kHeadLanes;
    const bool exists = head < 3 * arguments.heads && quad < arguments.head_quads;
    const int place = head * arguments.head_quads + quad;
    float4 low = exists ? row.load(place) : float4{};
    float4 high = exists ? row.load(place + 1) : float4{};
    float squares = sum_of_squares(low) + sum_of_squares(high);
#pragma unroll
    for (int distance = kHeadLanes / 2; distance > 0; distance /= 2) {
      squares += __shfl_xor_sync(kAllLanes, squares, distance);
    }
    if (!exists) continue;
    if (head < 2 * arguments.heads) {
      const float4* weight = head < arguments.heads ? arguments.query_weight : arguments.key_weight;
      low = low * weight[quad];
      high = high * weight[quad + 1];
    }
    const float scale = rsqrtf(squares / arguments.dimensions + arguments.epsilon);
    row.store(place, low * scale);
    row.store(place + 1, high * scale);
  }
}

struct ClampArguments {
  Rows input;
  Rows output;
  int first_column;
  const float* least;
  const float* most;
};

template <typename Element>
__global__ void __launch_bounds__(kRowThreads) clamp_kernel(const ClampArguments arguments) {
  let_next_kernel_start();
  const float least = *arguments.least;
  const float most = *arguments.most;
  const RowQuads<Element> input(arguments.input, blockIdx.x);
  const RowQuads<Element> output(arguments.output, blockIdx.x, arguments.first_column);
  wait_for_inputs();
  for (int quad = threadIdx.x; quad < arguments.input.width / 4; quad += kRowThreads) {
    // Unlike fminf, this keeps a NaN.
    output.store(quad, map_quad(input.load(quad), [=](float x) { return x < least ? least : x > most ? most : x; }));
  }
}

struct GateArguments {
  Rows gates;
  Rows rows;
  bool is_exact;
};

template <typename T>
__global__ void __launch_bounds__(kRowThreads) apply_gates_kernel(const GateArguments arguments) {
  let_next_kernel_start();
  wait_for_inputs();
  const RowQuads<T> gates(arguments.gates, blockIdx.x);
  const RowQuads<T> row(arguments.rows, blockIdx.x);
  const auto activate = [&](float x) {
    return arguments.is_exact ? x * normcdff(x) : x / (1 + __expf(-x * (1.59576912F + 0.0713548163F * x * x)));
  };
  for (int quad = threadIdx.x; quad < arguments.rows.width / 4; quad += kRowThreads) {
    row.store(quad, row.load(quad) * map_quad(gates.load(quad), activate));
  }
}

struct PoolArguments {
  Rows input;
  Rows output;
  int run;
  float factor;
  const float4* shift;
  const float4* scale;
};

__global__ void __launch_bounds__(kRowThreads) pool_kernel(const PoolArguments arguments) {
  let_next_kernel_start();
  wait_for_inputs();
  for (int quad = threadIdx.x; quad < arguments.output.width / 4; quad += kRowThreads) {
    float4 sum{};
    for (int part = 0; part < arguments.run; ++part) {
      sum = sum + RowQuads<float>(arguments.input, blockIdx.x * arguments.run + part).load(quad);
    }
    sum = sum * (arguments.factor / arguments.run);
    if (arguments.shift != nullptr) sum = (sum + arguments.shift[quad] * -1.0F) * arguments.scale[quad];
    RowQuads<float>(arguments.output, blockIdx.x).store(quad, sum);
  }
}

}  // namespace

void GpuGridOps::normalize_heads(const Rows& qkv, int heads, int dimensions, const Norm& queries, const Norm& keys) {
  if (qkv.count == 0) return;
  queue_.select();
  with_type(qkv.type, [&]<typename T>(T) {
    queue_.launcher().launch(normalize_heads_kernel<T>, {dim3(qkv.count), kRowThreads},
                             {qkv, heads, qkv.width / (3 * heads) / 4, static_cast<float>(dimensions), queries.epsilon,
                              quads_of(queries.weight.get()), quads_of(keys.weight.get())});
  });
}

void GpuGridOps::clamp(const Rows& input, const Bounds& bounds, const Rows& output, int first_column) {
  if (input.count == 0) return;
  queue_.select();
  with_any_type(input.type, [&]<typename Element>(Element) {
    queue_.launcher().launch(
        clamp_kernel<Element>, {dim3(input.count), kRowThreads},
        {input, output, first_column, values_of(bounds.least.get()), values_of(bounds.most.get())});
  });
}

void GpuGridOps::apply_gates(const Rows& gates, Activation activation, const Rows& rows) {
  if (rows.count == 0) return;
  queue_.select();
  with_type(rows.type, [&]<typename T>(T) {
    queue_.launcher().launch(apply_gates_kernel<T>, {dim3(rows.count), kRowThreads},
                             {gates, rows, activation == Activation::gelu});
  });
}

void GpuGridOps::pool(const Rows& input, const PatchPooling& pooling, const Rows& output) {
  if (output.count == 0) return;
  queue_.select();
  queue_.launcher().launch(pool_kernel, {dim3(output.count), kRowThreads},
                           {input, output, input.count / output.count, pooling.factor, quads_of(pooling.shift.get()),
                            quads_of(pooling.scale.get())});
}

}  // namespace tailrace::cuda
