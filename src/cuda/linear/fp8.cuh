// Rounding to E4M3 by integer arithmetic, since Ada GPUs run code compiled for Ampere, which has no such instruction.
#pragma once

#include "cuda/primitives.cuh"

namespace tailrace::cuda {

inline constexpr float kLargestFp8 = 448;

/// Divides by a scale and rounds. The quotients must not pass kLargestFp8 by more than a rounding error.
class Fp8Rounding {
 public:
  __device__ explicit Fp8Rounding(float scale) { factor_ = __fdividef(0x1p-8F, scale); }

  __device__ __forceinline__ uint32_t of_quad(float4 values) const {
    const uint2 halves = pack_quad<half>(values * factor_);
    return __byte_perm(in_upper_bytes(halves.x), in_upper_bytes(halves.y), 0x7531);
  }

  __device__ __forceinline__ uint2 of_halves(uint4 values) const {
    const half2 factor = __float2half2_rn(factor_);
    const auto pair = [&](uint32_t bits) {
      return in_upper_bytes(bits_as<uint32_t>(__hmul2(bits_as<half2>(bits), factor)));
    };
    return {__byte_perm(pair(values.x), pair(values.y), 0x7531), __byte_perm(pair(values.z), pair(values.w), 0x7531)};
  }

 private:
  /// At 2^-8 of its size, an E4M3 value is bits 7 to 13 of an fp16, subnormals included.
  static __device__ __forceinline__ uint32_t in_upper_bytes(uint32_t halves) {
    const uint32_t rounded = halves + 0x00400040U;
    return (rounded & 0x80008000U) | ((rounded << 1) & 0x7f007f00U);
  }

  float factor_;
};

}  // namespace tailrace::cuda
