#include "cuda/linear/kernels.h"
#include "cuda/primitives.cuh"

namespace tailrace::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpLanes;

struct Arguments {
  PackedMatrix matrix;
  std::uint8_t* shifts;
};

/// A warp takes a panel, and each four lanes a quad.
__global__ void __launch_bounds__(kThreads) shifts_kernel(const __grid_constant__ Arguments arguments) {
  constexpr uint32_t kExponentBits = 0x7c00;
  constexpr int kLargestExponent = 30;
  const PackedMatrix& matrix = arguments.matrix;
  const int panel = blockIdx.x * kWarps + threadIdx.x / kWarpLanes;
  let_next_kernel_start();
  wait_for_inputs();
  if (panel >= matrix.panels()) return;
  uint32_t largest = 0;
#pragma unroll 16
  for (int chunk = 0; chunk < matrix.chunks(); ++chunk) {
    const auto* groups = reinterpret_cast<const uint32_t*>(matrix.chunk(panel, chunk) + kChunkNibbleBytes);
    largest = max(largest, groups[lane_index()] & kExponentBits);
  }
  for (int distance = 1; distance < 4; distance *= 2) {
    largest = max(largest, __shfl_xor_sync(kAllLanes, largest, distance));
  }
  const int shift = max(kLargestExponent - static_cast<int>(largest >> 10U), 0);
  if (lane_index() % 4 == 0) arguments.shifts[panel * kPanelQuads + lane_index() / 4] = shift;
}

}  // namespace

void find_scale_shifts(Launcher& launcher, const PackedMatrix& matrix, std::uint8_t* shifts) {
  launcher.launch(shifts_kernel, {dim3(ceil_div(matrix.panels(), kWarps)), kThreads}, {matrix, shifts});
}

}  // namespace tailrace::cuda
