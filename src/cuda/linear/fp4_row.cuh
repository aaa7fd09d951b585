// Multiplying a chunk of an FP4 matrix by one row. The MMAs' spare columns keep the sums of the chunk's 8 half steps
// apart, so the scales go on those and the codes go to the tensor cores as they are. That saves a fifth of the work.
#pragma once

#include "cuda/linear/gemv_weights.cuh"

namespace tailrace::cuda {

/// As Fp4Weights, but each lane's sums are a part of its quad's, until `gather` has added them up.
template <typename T>
struct Fp4RowWeights : QuantizedWeights<false> {
  static constexpr bool kLacksOutputScales = true;

  static __device__ int input_vector(int operand) { return lane_index() % 8 * 2 + operand % 2; }

  static __device__ void multiply(PanelSums<8>& sums, uint32_t slot, const PackedMatrix& matrix, uint32_t input) {
    const Fp4Reader<T> reader(slot, matrix.group_shift());
    // Column c is half step c.
    const uint4 values = load_matrices(input);
    float raw[2][2][4] = {};
    uint32_t scales[2][4];
#pragma unroll
    for (int step = 0; step < kChunkSteps; ++step) {
      const auto loaded = reader.load(step);
      if (step == 0) memcpy(scales, loaded.scales, sizeof scales);
      const uint32_t words[4] = {loaded.codes.x, loaded.codes.y, loaded.codes.z, loaded.codes.w};
      const Pair factor = bits_as<Pair>(lane_index() / 8 == step ? kInputFactors : 0U);
      const auto own = [&](uint32_t pair) { return bits_as<uint32_t>(__hmul2(bits_as<Pair>(pair), factor)); };
#pragma unroll
      for (int index = 0; index < 4; ++index) {
        const int part = index % 2;
        const int half_step = index / 2;
        const auto codes = [&](int output, int pair) {
          return Fp4Bits<T>::codes(words[2 * part + output], 2 * half_step + pair);
        };
        multiply_add<T>(raw[part][half_step], {codes(0, 0), codes(1, 0), codes(0, 1), codes(1, 1)}, own(values.x),
                        own(values.y));
      }
    }
#pragma unroll
    for (int index = 0; index < 8; ++index) {
      const int output = index % 4;
      const int half_step = index / 4;
      sums[output / 2][0][output % 2 * 2] += raw[output / 2][half_step][output % 2 * 2 + half_step] *
                                             Fp4Bits<T>::wide_scale(scales[half_step][output], lane_index() % 4);
    }
  }

  static __device__ void gather(PanelSums<8>& sums) {
#pragma unroll
    for (int output = 0; output < 4; ++output) {
      float& sum = sums[output / 2][0][output % 2 * 2];
      sum += __shfl_xor_sync(kAllLanes, sum, 1);
      sum = (sum + __shfl_xor_sync(kAllLanes, sum, 2)) * kShortfall;
    }
  }

 private:
  using Pair = std::conditional_t<kIsHalf<T>, half2, __nv_bfloat162>;
  /// 1, or in bf16 2^64, without which the products would be too small for f32.
  static constexpr uint32_t kInputFactors = kIsHalf<T> ? 0x3c003c00 : 0x5f805f80;
  /// What codes, inputs and wide scales together lack of Fp4Reader's products.
  static constexpr float kShortfall = kIsHalf<T> ? 0x1p-16F : 0x1p32F;
};

}  // namespace tailrace::cuda
