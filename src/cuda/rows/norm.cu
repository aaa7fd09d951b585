#include "cuda/block.cuh"
#include "cuda/rows/rows.h"

namespace tailrace::cuda {
namespace {

constexpr int kThreads = 256;
/// A row of up to 4096 values stays in registers between the two passes; a wider one is partly read again.
constexpr int kHeldQuads = 4;

struct NormArguments {
  const float4* input;
  const float4* weight;
  void* output;
  int quads;
  float epsilon;
};

template <typename Output>
__global__ void __launch_bounds__(kThreads) normalize_kernel(const NormArguments arguments) {
  const size_t row_start = static_cast<size_t>(blockIdx.x) * arguments.quads;
  const float4* input = arguments.input + row_start;
  float4 weights[kHeldQuads];
  float4 values[kHeldQuads];
  let_next_kernel_start();
#pragma unroll
  for (int held = 0; held < kHeldQuads; ++held) {
    const int quad = held * kThreads + threadIdx.x;
    weights[held] = quad < arguments.quads ? arguments.weight[quad] : float4{};
  }
  wait_for_inputs();
#pragma unroll
  for (int held = 0; held < kHeldQuads; ++held) {
    const int quad = held * kThreads + threadIdx.x;
    values[held] = quad < arguments.quads ? input[quad] : float4{};
  }

  float squares = 0;
#pragma unroll
  for (const float4 value : values) squares += sum_of_squares(value);
  for (int quad = kHeldQuads * kThreads + threadIdx.x; quad < arguments.quads; quad += kThreads) {
    squares += sum_of_squares(input[quad]);
  }
  const float scale = rsqrtf(block_sum(squares) / (4 * arguments.quads) + arguments.epsilon);

  const auto store = [&](int quad, float4 value, float4 weight) {
    if constexpr (std::is_same_v<Output, float>) {
      static_cast<float4*>(arguments.output)[row_start + quad] = value * scale * weight;
    } else {
      static_cast<uint2*>(arguments.output)[row_start + quad] = pack_quad<Output>(value * scale * weight);
    }
  };
#pragma unroll
  for (int held = 0; held < kHeldQuads; ++held) {
    const int quad = held * kThreads + threadIdx.x;
    if (quad < arguments.quads) store(quad, values[held], weights[held]);
  }
  for (int quad = kHeldQuads * kThreads + threadIdx.x; quad < arguments.quads; quad += kThreads) {
    store(quad, input[quad], arguments.weight[quad]);
  }
}

}  // namespace

void normalize(Launcher& launcher, const Rows& input, const Norm& norm, const Rows& output) {
  const auto launch = [&]<typename Output>(Output) {
    launcher.launch(normalize_kernel<Output>, {dim3(input.count), kThreads},
                    {static_cast<const float4*>(input.data), reinterpret_cast<const float4*>(values_of(*norm.weight)),
                     output.data, input.width / 4, norm.epsilon});
  };
  if (output.type == DType::f32) {
    launch(float{});
  } else {
    with_type(output.type, launch);
  }
}

}  // namespace tailrace::cuda
