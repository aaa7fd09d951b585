// Rounds rows to FP8, each under a scale of its own.
#include "cuda/block.cuh"
#include "cuda/linear/fp4.cuh"
#include "cuda/linear/fp8.cuh"
#include "cuda/linear/kernels.h"
#include "cuda/rows/quads.cuh"

namespace tailrace::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpLanes;
/// A thread keeps this many vectors of its row between the passes, and reads any more again.
constexpr int kHeldVectors = 8;

struct RowArguments {
  Rows input;
  const float4* norm_weight;
  float norm_epsilon;
  Fp8Rows rounded;
  bool as_packed;
};

/// Word t of 16 values in the packed order, from their quads t / 2 and 2 + t / 2.
__device__ __forceinline__ uint32_t packed_word(uint32_t low, uint32_t high, int word) {
  return __byte_perm(low, high, word % 2 == 0 ? 0x1504 : 0x3726);
}

/// Magnitudes compare as integers, under which NaN is the largest.
__device__ __forceinline__ uint32_t peak_bits(float4 values) {
  const auto bits = [](float value) { return __float_as_uint(fabsf(value)); };
  return max(max(bits(values.x), bits(values.y)), max(bits(values.z), bits(values.w)));
}

/// A block takes one row. Only f32 rows have a norm, whose common factor goes into the scale.
template <typename Input>
__global__ void __launch_bounds__(kThreads) round_rows_kernel(const __grid_constant__ RowArguments arguments) {
  constexpr bool kNormed = std::is_same_v<Input, float>;
  constexpr int kVectorQuads = kNormed ? 1 : 2;
  const int row = row_from_last();
  const size_t row_start = static_cast<size_t>(row) * arguments.input.width;
  const auto* input = reinterpret_cast<const uint4*>(static_cast<const Input*>(arguments.input.data) + row_start);
  const int vectors = arguments.input.width / (4 * kVectorQuads);
  let_next_kernel_start();
  wait_for_inputs();
  uint4 held[kHeldVectors];
#pragma unroll
  for (int index = 0; index < kHeldVectors; ++index) {
    const int vector = index * kThreads + threadIdx.x;
    held[index] = vector < vectors ? input[vector] : uint4{};
  }
  const auto for_each_vector = [&](auto visit) {
#pragma unroll
    for (int index = 0; index < kHeldVectors; ++index) {
      if (const int vector = index * kThreads + threadIdx.x; vector < vectors) visit(vector, held[index]);
    }
    for (int vector = kHeldVectors * kThreads + threadIdx.x; vector < vectors; vector += kThreads) {
      visit(vector, input[vector]);
    }
  };
  const auto quad_of = [&](int vector, uint4 bits, int half) {
    if constexpr (kNormed) {
      return bits_as<float4>(bits) * __ldg(arguments.norm_weight + vector);
    } else {
      return unpack_quad<Input>(half == 0 ? uint2{bits.x, bits.y} : uint2{bits.z, bits.w});
    }
  };

  float squares = 0;
  uint32_t peak = __float_as_uint(1e-30F);
  for_each_vector([&](int vector, uint4 bits) {
    if (kNormed) squares += sum_of_squares(bits_as<float4>(bits));
#pragma unroll
    for (int half = 0; half < kVectorQuads; ++half) peak = max(peak, peak_bits(quad_of(vector, bits, half)));
  });
  const float scale = __uint_as_float(block_max(peak, 0U)) / kLargestFp8;
  const float common = kNormed ? rsqrtf(block_sum(squares) / arguments.input.width + arguments.norm_epsilon) : 1;
  if (threadIdx.x == 0) arguments.rounded.scales[row] = scale * common;

  const Fp8Rounding rounding(scale);
  std::byte* output = arguments.rounded.values + row_start;
  for_each_vector([&](int vector, uint4 bits) {
    // The lanes that share 16 values.
    constexpr int kLanes = 4 / kVectorQuads;
    const unsigned lanes = ((1U << kLanes) - 1) << lane_index() / kLanes * kLanes;
    uint32_t first = rounding.of_quad(quad_of(vector, bits, 0));
    if constexpr (kNormed) {
      if (arguments.as_packed) {
        first = packed_word(__shfl_sync(lanes, first, vector % 4 / 2, kLanes),
                            __shfl_sync(lanes, first, 2 + vector % 4 / 2, kLanes), vector);
      }
      reinterpret_cast<uint32_t*>(output)[vector] = first;
    } else {
      uint2 words{first, rounding.of_quad(quad_of(vector, bits, 1))};
      if (arguments.as_packed) {
        const bool is_low = vector % 2 == 0;
        (is_low ? words.y : words.x) = __shfl_xor_sync(lanes, is_low ? words.y : words.x, 1);
        words = {packed_word(words.x, words.y, 0), packed_word(words.x, words.y, 1)};
      }
      reinterpret_cast<uint2*>(output)[vector] = words;
    }
  });
}

struct ScaleArguments {
  PackedMatrix matrix;
  float* scales;
};

/// A block takes one panel, and a lane one output, whose groups' words bound its weights.
__global__ void __launch_bounds__(kThreads) bound_weights_kernel(const __grid_constant__ ScaleArguments arguments) {
  __shared__ float of_warps[kWarps][kPanelOutputs];
  const PackedMatrix& matrix = arguments.matrix;
  const int chunk_groups = kChunkInputs / matrix.group_size;
  let_next_kernel_start();
  // This floor keeps the rounding's factor within fp16.
  float peak = 1e-4F;
  if (matrix.fp4) {
    const float scale = matrix.output_scales[blockIdx.x * kPanelOutputs + lane_index()];
    peak = fmaxf(peak, fabsf(scale) * Fp4Bits<half>::kLargestProduct);
  }
  const int groups = matrix.fp4 ? 0 : matrix.inputs / matrix.group_size;
  const float largest_byte = matrix.fp8 ? kLargestFp8 : 128;
#pragma unroll 4
  for (int group = threadIdx.x / kWarpLanes; group < groups; group += kWarps) {
    const std::byte* words = matrix.chunk(blockIdx.x, group / chunk_groups) + matrix.value_bytes();
    const uint32_t word = reinterpret_cast<const uint32_t*>(words + group % chunk_groups * kGroupBytes)[lane_index()];
    const float2 scale_and_zero = unpack_pair<half>(word);
    const float steps = fmaxf(scale_and_zero.y - 1024, 1024 + 15 - scale_and_zero.y);
    peak = fmaxf(peak, fabsf(matrix.has_bytes() ? __uint_as_float(word) * largest_byte : scale_and_zero.x * steps));
  }
  of_warps[threadIdx.x / kWarpLanes][lane_index()] = peak;
  __syncthreads();
  wait_for_inputs();
  if (threadIdx.x >= kPanelOutputs) return;
  for (const auto& of_warp : of_warps) peak = fmaxf(peak, of_warp[threadIdx.x]);
  arguments.scales[blockIdx.x * kPanelOutputs + threadIdx.x] = peak / kLargestFp8;
}

}  // namespace

void round_rows_to_fp8(Launcher& launcher, const Rows& input, const Norm* norm, const Fp8Rows& rounded,
                       bool as_packed) {
  const RowArguments arguments{input, norm == nullptr ? nullptr : quads_of(norm->weight.get()),
                               norm == nullptr ? 0 : norm->epsilon, rounded, as_packed};
  with_any_type(input.type, [&]<typename Input>(Input) {
    launcher.launch(round_rows_kernel<Input>, {dim3(input.count), kThreads}, arguments);
  });
}

void round_matrix_to_fp8(Launcher& launcher, const PackedMatrix& matrix, const Fp8Rows& rounded) {
  if (!matrix.quantized()) {
    round_rows_to_fp8(launcher, {matrix.weights, matrix.compute_type, matrix.padded_outputs(), matrix.inputs}, nullptr,
                      rounded);
    return;
  }
  launcher.launch(bound_weights_kernel, {dim3(matrix.panels()), kThreads}, {matrix, rounded.scales});
  unpack_matrix_to_fp8(launcher, matrix, rounded);
}

}  // namespace tailrace::cuda
