// Writes a quantised matrix out in the dense layout, for the GEMMs that take many rows.
#include "cuda/linear/dequantize.cuh"
#include "cuda/linear/fp8.cuh"
#include "cuda/linear/kernels.h"

namespace tailrace::cuda {
namespace {

constexpr int kThreads = kChunkSteps * kWarpLanes;
constexpr int kRowVectors = kChunkInputs / kVectorValues;

struct Arguments {
  PackedMatrix matrix;
  std::byte* dense;
  const float* fp8_scales;
};

using ChunkValues = uint4[kPanelOutputs][kRowVectors];

/// A pair of an FP4 matrix whose compute type is `Packed`.
template <typename Packed>
__device__ __forceinline__ float2 fp4_pair(uint32_t codes, int index, uint32_t scales, int step) {
  return unpack_pair<Packed>(Fp4Bits<Packed>::pair(codes, index, Fp4Bits<Packed>::scales(scales, step / 2), step));
}

/// Vector v of output o lands at [o][v ^ (o / 4)].
template <typename T>
__device__ __forceinline__ void unpack_chunk(const PackedMatrix& matrix, int panel, const std::byte* chunk,
                                             ChunkValues& values) {
  const int step = threadIdx.x / kWarpLanes;
  const int quad = lane_index() / 4;
  const auto words_at = [&](int offset, int index, uint32_t(&words)[4]) {
    const uint4 loaded = reinterpret_cast<const uint4*>(chunk + offset)[index];
    memcpy(words, &loaded, sizeof(loaded));
  };
  uint32_t groups[4];
  uint32_t words[2][4] = {};
  words_at(matrix.value_bytes() + (matrix.fp4 ? 0 : step >> matrix.group_shift()) * kGroupBytes, quad, groups);
  words_at((matrix.has_bytes() ? 2 * step : step) * kStepBytes, lane_index(), words[0]);
  if (matrix.has_bytes()) words_at((2 * step + 1) * kStepBytes, lane_index(), words[1]);
  // The scales of the steps' second halves.
  if (matrix.fp4) words_at(matrix.chunk_bytes() - kGroupBytes, quad, words[1]);
#pragma unroll
  for (int index = 0; index < 4; ++index) {
    uint32_t pairs[4];
    const auto each_pair = [&](auto pair_of) {
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) pairs[pair] = pair_of(pair);
    };
    if (matrix.fp8) {
      each_pair([&](int pair) { return Fp8Group<T>(groups[index]).pair(words[pair / 2][index], pair % 2); });
    } else if (matrix.int8) {
      each_pair([&](int pair) { return Int8Group<T>(groups[index]).pair(words[pair / 2][index], pair % 2); });
    } else if (matrix.fp4) {
      const float scale = matrix.output_scales[panel * kPanelOutputs + 4 * quad + index];
      each_pair([&](int pair) {
        const uint32_t scales = pair < 2 ? groups[index] : words[1][index];
        const float2 both = matrix.compute_type == DType::f16 ? fp4_pair<half>(words[0][index], pair, scales, step)
                                                              : fp4_pair<bfloat16>(words[0][index], pair, scales, step);
        return pack_pair<T>(both.x * scale, both.y * scale);
      });
    } else {
      Group<T>(groups[index]).template unpack<true>(words[0][index], pairs);
    }
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      reinterpret_cast<uint32_t*>(&values[4 * quad + index][(4 * step + pair) ^ quad])[lane_index() % 4] = pairs[pair];
    }
  }
}

/// A block takes one chunk and a warp one step. The values are transposed in shared memory, so that whole lines are
/// written.
template <typename T, bool kToFp8>
__global__ void __launch_bounds__(kThreads) unpack_kernel(const __grid_constant__ Arguments arguments) {
  __shared__ ChunkValues values;
  const PackedMatrix& matrix = arguments.matrix;
  const int panel = blockIdx.x / matrix.chunks();
  const int chunk = blockIdx.x % matrix.chunks();
  unpack_chunk<T>(matrix, panel, matrix.chunk(panel, chunk), values);
  __syncthreads();

  wait_for_inputs();
  constexpr int kOwnVectors = kToFp8 ? 2 : 1;
  constexpr int kRowThreads = kRowVectors / kOwnVectors;
  const int vector = threadIdx.x % kRowThreads * kOwnVectors;
  const int input = chunk * kChunkInputs + vector * kVectorValues;
  if (input >= matrix.inputs) return;
#pragma unroll
  for (int first = 0; first < kPanelOutputs; first += kThreads / kRowThreads) {
    const int row = first + threadIdx.x / kRowThreads;
    const size_t at = static_cast<size_t>(panel * kPanelOutputs + row) * matrix.inputs + input;
    if constexpr (kToFp8) {
      const Fp8Rounding rounding(arguments.fp8_scales[panel * kPanelOutputs + row]);
      const uint2 low = rounding.of_halves(values[row][vector ^ (row / 4)]);
      const uint2 high = rounding.of_halves(values[row][(vector + 1) ^ (row / 4)]);
      *reinterpret_cast<uint4*>(arguments.dense + at) = {low.x, low.y, high.x, high.y};
    } else {
      *reinterpret_cast<uint4*>(arguments.dense + 2 * at) = values[row][vector ^ (row / 4)];
    }
  }
}

LaunchShape shape_of(const PackedMatrix& matrix) { return {dim3(matrix.panels() * matrix.chunks()), kThreads}; }

}  // namespace

void unpack_matrix(Launcher& launcher, const PackedMatrix& matrix, std::byte* dense) {
  with_type(matrix.compute_type, [&]<typename T>(T) {
    launcher.launch(unpack_kernel<T, false>, shape_of(matrix), {matrix, dense, nullptr});
  });
}

void unpack_matrix_to_fp8(Launcher& launcher, const PackedMatrix& matrix, const Fp8Rows& rounded) {
  launcher.launch(unpack_kernel<half, true>, shape_of(matrix), {matrix, rounded.values, rounded.scales});
}

}  // namespace tailrace::cuda
