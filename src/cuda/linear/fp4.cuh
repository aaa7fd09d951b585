// The bits of an FP4 matrix, which are arranged for the compute type so that unpacking takes few instructions.
//
// A code's three bits of magnitude go to the bottom of T's exponent and the top of its fraction, where they read as
// the code's value times a tiny power of two. A scale is a byte of 5 bits of exponent and 3 of fraction, relative to
// the largest of its output, and reads as a huge number. Their product has 6 significant bits, so it is exact.
#pragma once

#include "cuda/primitives.cuh"

namespace tailrace::cuda {

/// (bits & kMask) | exponent, in one instruction.
template <uint32_t kMask>
__device__ __forceinline__ uint32_t under_exponent(uint32_t bits, uint32_t exponent) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(bits), "n"(kMask), "r"(exponent));
  return result;
}

__device__ __forceinline__ uint32_t rotate_right(uint32_t word, int count) {
  return __funnelshift_r(word, word, count);
}

template <typename T>
class Fp4Bits {
 public:
  /// No product of a code and a scale is larger.
  static constexpr float kLargestProduct = 6 * 3.75F;

  /// The part of a word that is its pair `index`. The pair's first code is the low nibble of `codes`.
  static __device__ __forceinline__ uint32_t place_pair(uint32_t codes, int index) {
    // Where each pair's first code has its fraction, its two bits of exponent and its sign. The second's are 16 on.
    constexpr int kHalfPlaces[4][4] = {{9, 10, 11, 15}, {1, 2, 3, 7}, {12, 13, 14, 8}, {4, 5, 6, 0}};
    constexpr int kBfloatPlaces[4][4] = {{6, 7, 8, 15}, {9, 10, 11, 18}, {12, 13, 14, 21}, {4, 0, 1, 3}};
    uint32_t word = 0;
#pragma unroll
    for (int bit = 0; bit < 8; ++bit) {
      const int place = (kIsHalf<T> ? kHalfPlaces[index][bit % 4] : kBfloatPlaces[index][bit % 4]) + bit / 4 * 16;
      word |= (codes >> bit & 1) << place % 32;
    }
    return word;
  }

  /// The part of a word of scales that is `step`'s. `scale` and `largest` are the bits of floats.
  static __device__ __forceinline__ uint32_t place_scale(uint32_t scale, uint32_t largest, int step) {
    const int byte = static_cast<int>(scale >> 20) - static_cast<int>(largest >> 23 << 3) + (kTopExponent << 3);
    return scale == 0 || byte < 8 ? 0 : rotate_right(byte, 32 - kScaleShift - step % 2 * 16 - step / 2 * 8);
  }

  /// What the products lack, in an output whose largest scale has these bits.
  static __device__ __forceinline__ float output_scale(uint32_t largest) {
    return __uint_as_float(largest & 0x7f800000U) / 2;
  }

  /// Those of steps 2 * `index` and the next, as a pair of T.
  static __device__ __forceinline__ uint32_t scales(uint32_t word, int index) {
    constexpr uint32_t kMask = 0x00ff00ffU << kScaleShift;
    const uint32_t bits = rotate_right(word, 8 * index);
    return kIsHalf<T> ? bits & kMask : under_exponent<kMask>(bits, 0x70007000);
  }

  /// `step`'s scale as a float, which is 2^30 times its share of `output_scale`.
  static __device__ __forceinline__ float wide_scale(uint32_t word, int step) {
    const uint32_t bits = rotate_right(word, kScaleShift + step % 2 * 16 + step / 2 * 8 + 12);
    return __uint_as_float(under_exponent<0x0ff00000>(bits, 0x40000000));
  }

  /// Pair `index` of a word, too small by 2^14 in fp16 and 2^126 in bf16.
  static __device__ __forceinline__ uint32_t codes(uint32_t word, int index) {
    if constexpr (kIsHalf<T>) {
      if (index >= 2) {
        // The signs from one shift and the rest from the other.
        asm("lop3.b32 %0, %1, %2, 0x80808080, 0xe4;" : "=r"(word) : "r"(word << 7), "r"(word >> 3));
      }
      return word << (8 * (index % 2)) & 0x8e008e00U;
    } else {
      // The last pair has the bits that the others leave, and one multiplication makes its three shifts.
      return (index < 3 ? rotate_right(word, 3 * index) : (word & 0x001b001bU) * 0x1084) & 0x81c081c0U;
    }
  }

  /// Pair `index` of a word, times the one of `both_scales` that is `step`'s.
  static __device__ __forceinline__ uint32_t pair(uint32_t word, int index, uint32_t both_scales, int step) {
    const Pair both = bits_as<Pair>(both_scales);
    const T scale = step % 2 == 0 ? both.x : both.y;
    return bits_as<uint32_t>(__hmul2(bits_as<Pair>(codes(word, index)), Pair{scale, scale}));
  }

 private:
  using Pair = std::conditional_t<kIsHalf<T>, half2, __nv_bfloat162>;
  static constexpr int kScaleShift = kIsHalf<T> ? 7 : 4;
  static constexpr int kTopExponent = 30;
};

}  // namespace tailrace::cuda
