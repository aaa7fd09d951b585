#include <algorithm>

#include "cuda/block.cuh"
#include "cuda/linear/kernels.h"
#include "cuda/rows/quads.cuh"

namespace tailrace::cuda {
namespace {

constexpr int kMaxThreads = 1024;

struct Arguments {
  Rows input;
  const float* weight;
  const float* bias;
  float epsilon;
  const int4* order;
  Rows output;
};

/// A block takes one row. Only f32 rows have a norm.
template <typename Input, typename T>
__global__ void __launch_bounds__(kMaxThreads) reorder_kernel(const Arguments arguments) {
  constexpr bool kNormed = std::is_same_v<Input, float>;
  const int width = arguments.input.width;
  const Input* input = static_cast<const Input*>(arguments.input.data) + static_cast<size_t>(blockIdx.x) * width;
  let_next_kernel_start();
  wait_for_inputs();
  float mean = 0;
  float scale = 1;
  if constexpr (kNormed) {
    const auto mean_of = [&](auto function) {
      float sum = 0;
#pragma unroll 4
      for (int column = threadIdx.x; column < width; column += blockDim.x) sum += function(input[column]);
      return block_sum(sum) / width;
    };
    if (arguments.bias != nullptr) mean = mean_of([](float value) { return value; });
    scale = rsqrtf(mean_of([&](float value) { return (value - mean) * (value - mean); }) + arguments.epsilon);
  }
  const auto value_at = [&](int column) {
    if (column < 0) return 0.0F;
    const auto value = static_cast<float>(input[column]);
    if (!kNormed) return value;
    return (value - mean) * scale * arguments.weight[column] + (arguments.bias == nullptr ? 0 : arguments.bias[column]);
  };
  const RowQuads<T> output(arguments.output, blockIdx.x);
#pragma unroll 2
  for (int quad = threadIdx.x; quad < arguments.output.width / 4; quad += blockDim.x) {
    const int4 columns = __ldg(arguments.order + quad);
    output.store(quad, {value_at(columns.x), value_at(columns.y), value_at(columns.z), value_at(columns.w)});
  }
}

}  // namespace

void reorder_columns(Launcher& launcher, const Rows& input, const Norm* norm, const std::int32_t* order,
                     const Rows& output) {
  const Norm none;
  const Norm& applied = norm == nullptr ? none : *norm;
  const LaunchShape shape{dim3(input.count), std::min(kMaxThreads, round_up(output.width / 4, kWarpLanes))};
  with_type(output.type, [&]<typename T>(T) {
    launcher.launch(norm == nullptr ? reorder_kernel<T, T> : reorder_kernel<float, T>, shape,
                    {input, values_of(applied.weight.get()), values_of(applied.bias.get()), applied.epsilon,
                     reinterpret_cast<const int4*>(order), output});
  });
}

}  // namespace tailrace::cuda
