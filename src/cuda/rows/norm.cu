#include <algorithm>

#include "cuda/block.cuh"
#include "cuda/rows/quads.cuh"
#include "cuda/rows/rows.h"

namespace tailrace::cuda {
namespace {

constexpr int kMaxThreads = 256;
/// A row of up to 4096 values stays in registers between the passes; a wider one is partly read again.
constexpr int kHeldQuads = 4;

struct Arguments {
  Rows input;
  Rows output;
  const float4* weight;
  const float4* bias;
  int first_column;
  int quads;
  float epsilon;
};

/// A block takes one row.
template <typename Input, typename Output>
__global__ void __launch_bounds__(kMaxThreads) normalize_kernel(const Arguments arguments) {
  const int row = row_from_last();
  const RowQuads<Input> input(arguments.input, row, arguments.first_column);
  const RowQuads<Output> output(arguments.output, row, arguments.first_column);
  const auto quad_of = [](int held) { return static_cast<int>(held * blockDim.x + threadIdx.x); };
  float4 weights[kHeldQuads];
  float4 values[kHeldQuads];
  let_next_kernel_start();
#pragma unroll
  for (int held = 0; held < kHeldQuads; ++held)
    weights[held] = arguments.weight[min(quad_of(held), arguments.quads - 1)];
  wait_for_inputs();
#pragma unroll
  for (int held = 0; held < kHeldQuads; ++held) {
    values[held] = quad_of(held) < arguments.quads ? input.load(quad_of(held)) : float4{};
  }

  const auto for_each_quad = [&](auto visit) {
#pragma unroll
    for (int held = 0; held < kHeldQuads; ++held) {
      if (quad_of(held) < arguments.quads) visit(quad_of(held), values[held], weights[held]);
    }
#pragma unroll 2
    for (int quad = quad_of(kHeldQuads); quad < arguments.quads; quad += blockDim.x) {
      visit(quad, input.load(quad), arguments.weight[quad]);
    }
  };
  const auto mean_of = [&](auto sum_of_quad) {
    float sum = 0;
    for_each_quad([&](int, float4 value, float4) { sum += sum_of_quad(value); });
    return block_sum(sum) / (4 * arguments.quads);
  };

  const bool centered = arguments.bias != nullptr;
  const float mean = centered ? mean_of([](float4 value) { return value.x + value.y + value.z + value.w; }) : 0;
  const float4 shift{-mean, -mean, -mean, -mean};
  const float scale = rsqrtf(mean_of([&](float4 value) { return sum_of_squares(value + shift); }) + arguments.epsilon);
  for_each_quad([&](int quad, float4 value, float4 weight) {
    output.store(quad, (value + shift) * scale * weight + (centered ? __ldg(arguments.bias + quad) : float4{}));
  });
}

template <typename Input, typename Output>
void launch(Launcher& launcher, const Rows& input, int first_column, int columns, const Norm& norm,
            const Rows& output) {
  const int threads = std::min(kMaxThreads, round_up(ceil_div(columns / 4, kHeldQuads), kWarpLanes));
  launcher.launch(
      normalize_kernel<Input, Output>, {dim3(input.count), threads},
      {input, output, quads_of(norm.weight.get()), quads_of(norm.bias.get()), first_column, columns / 4, norm.epsilon});
}

}  // namespace

void normalize(Launcher& launcher, const Rows& input, const Norm& norm, const Rows& output) {
  with_any_type(output.type,
                [&]<typename Output>(Output) { launch<float, Output>(launcher, input, 0, input.width, norm, output); });
}

void normalize_columns(Launcher& launcher, const Rows& rows, int first_column, int columns, const Norm& norm) {
  with_type(rows.type, [&]<typename T>(T) { launch<T, T>(launcher, rows, first_column, columns, norm, rows); });
}

}  // namespace tailrace::cuda
