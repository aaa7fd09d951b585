#pragma once

#include <immintrin.h>

#include <cstddef>

namespace tailrace::cpu {

/// What the kernels in cpu/vector need of an instruction set, beyond the arithmetic operators. No address need be
/// aligned.
struct Avx2 {
  static constexpr int kLanes = 8;
  using Floats = float __attribute__((vector_size(kLanes * sizeof(float))));

  static Floats splat(float value) { return _mm256_set1_ps(value); }
  static Floats load(const void* source) { return _mm256_loadu_ps(static_cast<const float*>(source)); }
  static void store(float* destination, Floats values) { _mm256_storeu_ps(destination, values); }

  static Floats load_f16(const void* source) { return _mm256_cvtph_ps(load_half(source)); }

  static Floats load_bf16(const void* source) {
    // The broadcast is part of the load, so this is one operation where widening and shifting are two.
    const __m256i to_high_halves = _mm256_setr_epi8(-1, -1, 0, 1, -1, -1, 2, 3, -1, -1, 4, 5, -1, -1, 6, 7, -1, -1, 8,
                                                    9, -1, -1, 10, 11, -1, -1, 12, 13, -1, -1, 14, 15);
    return _mm256_castsi256_ps(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_half(source)), to_high_halves));
  }

  /// Unsigned, lowest first.
  static Floats load_nibbles(const void* source) {
    int word = 0;
    __builtin_memcpy(&word, source, sizeof word);
    const __m256i shifted = _mm256_srlv_epi32(_mm256_set1_epi32(word), _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28));
    return _mm256_cvtepi32_ps(_mm256_and_si256(shifted, _mm256_set1_epi32(15)));
  }

  /// Rounds once.
  static Floats multiply_add(Floats left, Floats right, Floats addend) { return _mm256_fmadd_ps(left, right, addend); }
  /// Both pass on a NaN in `second`.
  static Floats max(Floats first, Floats second) { return _mm256_max_ps(first, second); }
  static Floats min(Floats first, Floats second) { return _mm256_min_ps(first, second); }
  static Floats round(Floats values) { return _mm256_round_ps(values, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC); }

  /// For whole numbers from -126 to 127.
  static Floats power_of_two(Floats exponents) {
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtps_epi32(exponents + splat(127)), 23));
  }

  static Floats zero_where_less(Floats values, Floats left, Floats right) {
    return _mm256_andnot_ps(_mm256_cmp_ps(left, right, _CMP_LT_OQ), values);
  }

  static float largest_lane(Floats values) {
    values = max(values, _mm256_permute2f128_ps(values, values, 1));
    values = max(values, _mm256_permute_ps(values, 0x4e));
    return max(values, _mm256_permute_ps(values, 0xb1))[0];
  }

  static void transpose(Floats (&rows)[kLanes]) {
    Floats quads[kLanes];
    for (int first = 0; first < kLanes; first += 4) {
      const Floats low = _mm256_unpacklo_ps(rows[first], rows[first + 1]);
      const Floats high = _mm256_unpackhi_ps(rows[first], rows[first + 1]);
      const Floats next_low = _mm256_unpacklo_ps(rows[first + 2], rows[first + 3]);
      const Floats next_high = _mm256_unpackhi_ps(rows[first + 2], rows[first + 3]);
      quads[first] = _mm256_shuffle_ps(low, next_low, 0x44);
      quads[first + 1] = _mm256_shuffle_ps(low, next_low, 0xee);
      quads[first + 2] = _mm256_shuffle_ps(high, next_high, 0x44);
      quads[first + 3] = _mm256_shuffle_ps(high, next_high, 0xee);
    }
    for (int i = 0; i < 4; ++i) {
      rows[i] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
      rows[i + 4] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
    }
  }

 private:
  static __m128i load_half(const void* source) { return _mm_loadu_si128(static_cast<const __m128i*>(source)); }
};

}  // namespace tailrace::cpu
