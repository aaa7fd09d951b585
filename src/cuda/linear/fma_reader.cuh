// Unpacks 4-bit weights to fp16 with one FMA for each pair, where ChunkReader subtracts and then multiplies.
//
// A masked nibble q reads as the subnormal q * 2^-24. With the scale s raised by 2^shift, one FMA then gives
// (q * s - zero * s) * 2^(shift - 24), and the sums are put right at the end. Each quad of outputs has the largest
// shift that keeps its scales finite. Unlike q - zero, the product zero * s is rounded, as a weight of that size would
// be.
#pragma once

#include "cuda/linear/dequantize.cuh"

namespace tailrace::cuda {

/// As ChunkReader, for fp16 and groups of 128.
class FmaReader : public ChunkReader<half, true> {
 public:
  using ChunkReader::ChunkReader;

  /// Before a panel's first chunk. `shift` is that of the lane's quad, from `find_scale_shifts`.
  __device__ __forceinline__ void begin_panel(int shift) {
    constexpr int kLargestPower = 15;
    const auto power_of_two = [](int power) { return static_cast<uint32_t>(power + 15) << 10U; };
    const int first = min(shift, kLargestPower);
    first_factors_ = bits_as<half2>(power_of_two(first) | kMinusUpperUnit << 16U);
    second_factors_ = bits_as<half2>(power_of_two(shift - first) | power_of_two(shift - first - 4) << 16U);
  }

  /// Gives PanelSums the factor that they lack.
  template <int kTiles>
  __device__ __forceinline__ void finish_panel(float (&sums)[2][kTiles][4]) const {
    const float raised_by = __low2float(first_factors_) * __low2float(second_factors_);
    // 2^24 over a power of two. A division would call a function, which serialises wgmma.
    const float factor = __uint_as_float(__float_as_uint(0x1p24F) + __float_as_uint(1.0F) - __float_as_uint(raised_by));
#pragma unroll
    for (int sum = 0; sum < 8 * kTiles; ++sum) sums[sum / 4 % 2][sum / 8][sum % 4] *= factor;
  }

  /// Steps must come in order.
  template <bool kScaled>
  __device__ __forceinline__ void unpack(int step, const Loaded& loaded, StepOperands& operands) {
    static_assert(kScaled);
    const uint32_t groups[4] = {loaded.groups.x, loaded.groups.y, loaded.groups.z, loaded.groups.w};
    const uint32_t words[4] = {loaded.nibbles.x, loaded.nibbles.y, loaded.nibbles.z, loaded.nibbles.w};
    uint32_t pairs[4][4];
#pragma unroll
    for (int output = 0; output < 4; ++output) {
      if (step == 0) begin_group(output, groups[output]);
#pragma unroll
      for (int index = 0; index < 4; ++index) {
        const uint32_t nibbles = words[output] >> (index / 2 * 8) & 0x000f000fU << (index % 2 * 4);
        const half2 scale = index % 2 == 0 ? __low2half2(scales_[output]) : __high2half2(scales_[output]);
        pairs[output][index] = bits_as<uint32_t>(__hfma2(bits_as<half2>(nibbles), scale, offsets_[output]));
      }
    }
#pragma unroll
    for (int part = 0; part < 2; ++part) {
      const uint32_t(&upper)[4] = pairs[2 * part];
      const uint32_t(&lower)[4] = pairs[2 * part + 1];
      operands[part][0] = {upper[0], lower[0], upper[1], lower[1]};
      operands[part][1] = {upper[2], lower[2], upper[3], lower[3]};
    }
  }

 private:
  /// -2^-20, where 2^-20 is what a byte's upper nibble counts in.
  static constexpr uint32_t kMinusUpperUnit = 0x8010;

  __device__ __forceinline__ void begin_group(int output, uint32_t word) {
    // The scale, partly raised, and -zero * 2^-20. Both are exact.
    const half2 both = __hfma2(bits_as<half2>(word), first_factors_, __floats2half2_rn(0, 1024 * 0x1p-20F));
    scales_[output] = __hmul2(__low2half2(both), second_factors_);
    offsets_[output] = __hmul2(__high2half2(scales_[output]), __high2half2(both));
  }

  /// 2^shift can be beyond fp16, so it comes in two factors.
  half2 first_factors_;
  half2 second_factors_;
  /// For a byte's lower nibble, and its upper.
  half2 scales_[4];
  half2 offsets_[4];
};

}  // namespace tailrace::cuda
