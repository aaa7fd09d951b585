#include "cuda/linear/dequantize.cuh"
#include "cuda/linear/kernels.h"

namespace tailrace::cuda {
namespace {

struct Arguments {
  PackedMatrix matrix;
  std::byte* dense;
};

/// A block takes one chunk and a warp one step. The values turn in shared memory, so that whole lines are written.
template <typename T>
__global__ void __launch_bounds__(kChunkSteps* kWarpLanes) unpack_kernel(const __grid_constant__ Arguments arguments) {
  constexpr int kRowVectors = kChunkInputs / kVectorValues;
  __shared__ uint4 tile[kPanelOutputs][kRowVectors];
  const PackedMatrix& matrix = arguments.matrix;
  const int panel = blockIdx.x / matrix.chunks();
  const int chunk_index = blockIdx.x % matrix.chunks();
  const std::byte* chunk = matrix.chunk(panel, chunk_index);
  const int step = threadIdx.x / kWarpLanes;
  const int quad = lane_index() / 4;

  const uint4 words = reinterpret_cast<const uint4*>(chunk)[threadIdx.x];
  const uint4 groups =
      reinterpret_cast<const uint4*>(chunk + kChunkNibbleBytes + (step >> matrix.group_shift()) * kGroupBytes)[quad];
  const uint32_t word_of[4] = {words.x, words.y, words.z, words.w};
  const uint32_t group_of[4] = {groups.x, groups.y, groups.z, groups.w};
#pragma unroll
  for (int index = 0; index < 4; ++index) {
    uint32_t pairs[4];
    Group<T>(group_of[index]).template unpack<true>(word_of[index], pairs);
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      reinterpret_cast<uint32_t*>(&tile[4 * quad + index][(4 * step + pair) ^ quad])[lane_index() % 4] = pairs[pair];
    }
  }
  __syncthreads();

  wait_for_inputs();
  const int vector = threadIdx.x % kRowVectors;
  const int input = chunk_index * kChunkInputs + vector * kVectorValues;
  if (input >= matrix.inputs) return;
  for (int row = threadIdx.x / kRowVectors; row < kPanelOutputs; row += blockDim.x / kRowVectors) {
    T* values =
        reinterpret_cast<T*>(arguments.dense) + static_cast<size_t>(panel * kPanelOutputs + row) * matrix.inputs;
    *reinterpret_cast<uint4*>(values + input) = tile[row][vector ^ (row / 4)];
  }
}

}  // namespace

void unpack_matrix(Launcher& launcher, const PackedMatrix& matrix, std::byte* dense) {
  with_type(matrix.compute_type, [&]<typename T>(T) {
    launcher.launch(unpack_kernel<T>, {dim3(matrix.panels() * matrix.chunks()), kChunkSteps * kWarpLanes},
                    {matrix, dense});
  });
}

}  // namespace tailrace::cuda
