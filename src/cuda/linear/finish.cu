#include <algorithm>

#include "cuda/linear/epilogue.cuh"

namespace tailrace::cuda {
namespace {

constexpr int kThreads = 256;

struct Arguments {
  Rows sums;
  int splits;
  Destination destination;
};

template <typename T>
__global__ void __launch_bounds__(kThreads) finish_kernel(const __grid_constant__ Arguments arguments) {
  let_next_kernel_start();
  wait_for_inputs();
  const Destination& to = arguments.destination;
  const int quad = blockIdx.x * kThreads + threadIdx.x;
  if (!has_output(to, 4 * quad)) return;
  const size_t row_quads = arguments.sums.width / 4;
  for (int row = blockIdx.y; row < to.rows.count; row += gridDim.y) {
    const QuadStore<T> result(to, row, 4 * quad);
    const size_t first = row * row_quads + quad;
    float4 total{};
    if (arguments.sums.type == DType::f32) {
      // In batches, so that the loads overlap.
      constexpr int kBatch = 8;
      for (int split = 0; split < arguments.splits; split += kBatch) {
        float4 parts[kBatch];
#pragma unroll
        for (int index = 0; index < kBatch; ++index) {
          const size_t at = first + (split + index) * row_quads * to.rows.count;
          parts[index] =
              split + index < arguments.splits ? static_cast<const float4*>(arguments.sums.data)[at] : float4{};
        }
#pragma unroll
        for (const float4 part : parts) total = total + part;
      }
    } else {
      total = unpack_quad<T>(static_cast<const uint2*>(arguments.sums.data)[first]);
    }
    result.store(total);
  }
}

}  // namespace

void finish_sums(Launcher& launcher, const Rows& sums, int splits, DType compute_type, const Destination& destination) {
  constexpr int kMaxGridRows = 65535;
  const dim3 blocks(ceil_div(sums.width / 4, kThreads), std::min(destination.rows.count, kMaxGridRows));
  with_type(compute_type, [&]<typename T>(T) {
    launcher.launch(finish_kernel<T>, {blocks, kThreads}, {sums, splits, destination});
  });
}

}  // namespace tailrace::cuda
