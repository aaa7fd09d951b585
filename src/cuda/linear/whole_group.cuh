// Multiplying a chunk whose 128 inputs are one group, for few rows. The nibbles go to the tensor cores as they are, and
// the zero point comes off afterwards, times the sum of the group's inputs. That saves a third of the instructions.
#pragma once

#include "cuda/linear/dequantize.cuh"
#include "cuda/linear/panel_sums.cuh"

namespace tailrace::cuda {

/// Which 8 of a step's inputs each matrix of `load_matrices` must hold. One MMA takes the lower nibble of every byte,
/// and another the upper.
__device__ __forceinline__ int whole_group_vector(int operand) { return operand % 2 * 2 + operand / 2; }

/// In fp16 a masked nibble is an exact subnormal. In bf16 it reads as 128 more under a fixed exponent.
template <typename T>
__device__ __forceinline__ uint32_t bare_nibbles(uint32_t bits, int upper) {
  if (kIsHalf<T>) return bits & (0x000f000fU << (4 * upper));
  return under_exponent<0x000f000f>(bits >> (4 * upper), 0x43004300);
}

/// Adds to the first 8 rows. `input_at(step)` gives the lane's address for `load_matrices`. With more rows, the MMAs
/// that add up the inputs cost more than they save.
template <typename T, int kRows, typename InputAt>
__device__ __forceinline__ void multiply_whole_group(PanelSums<kRows>& sums, uint32_t chunk, InputAt input_at) {
  const uint32_t ones = kIsHalf<T> ? 0x3c003c00 : 0x3f803f80;
  float raw[2][2][4] = {};
  float input_sums[4] = {};
#pragma unroll
  for (int step = 0; step < kChunkSteps; ++step) {
    const uint4 words = load_shared(chunk + step * kStepBytes + lane_index() * 16);
    const uint4 values = load_matrices(input_at(step));
#pragma unroll
    for (int upper = 0; upper < 2; ++upper) {
      const uint2 operand = upper == 0 ? uint2{values.x, values.y} : uint2{values.z, values.w};
      const auto add = [&](float(&to)[4], uint32_t first, uint32_t second) {
        multiply_add<T>(to,
                        {bare_nibbles<T>(first, upper), bare_nibbles<T>(second, upper),
                         bare_nibbles<T>(first >> 8, upper), bare_nibbles<T>(second >> 8, upper)},
                        operand.x, operand.y);
      };
      add(raw[0][upper], words.x, words.y);
      add(raw[1][upper], words.z, words.w);
      multiply_add<T>(input_sums, {ones, ones, ones, ones}, operand.x, operand.y);
    }
  }

  const uint4 words = load_shared(chunk + kChunkNibbleBytes + lane_index() / 4 * 16);
  const uint32_t groups[4] = {words.x, words.y, words.z, words.w};
#pragma unroll
  for (int output = 0; output < 4; ++output) {
    const float2 group = unpack_pair<half>(groups[output]);
    const float minus_zero = (kIsHalf<T> ? 1024 : 1024 - 128) - group.y;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int index = output % 2 * 2 + row;
      const float lower = raw[output / 2][0][index];
      const float upper = raw[output / 2][1][index];
      const float total = kIsHalf<T> ? lower * 0x1p24F + upper * 0x1p20F : lower + upper;
      sums[output / 2][0][index] += (total + minus_zero * input_sums[row]) * group.x;
    }
  }
}

}  // namespace tailrace::cuda
