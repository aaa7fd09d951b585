#pragma once

#include <immintrin.h>

#include <cstddef>
#include <cstdint>

namespace tailrace::cpu {

/// What the kernels in cpu/vector need of an instruction set, beyond the arithmetic operators. No address need be
/// aligned.
struct Avx2 {
  static constexpr int kLanes = 8;
  /// The rows of a register tile, which is two vectors wide.
  static constexpr int kTileRows = 6;
  /// With 4-bit weights, whose tile holds its sums both as integers and as floats.
  static constexpr int kNibbleRows = 3;
  using Floats = float __attribute__((vector_size(kLanes * sizeof(float))));
  using Ints = std::int32_t __attribute__((vector_size(kLanes * sizeof(std::int32_t))));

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

  /// Too small by kE4m3Shortfall.
  static Floats load_e4m3(const void* source) {
    const __m128i widened = _mm_cvtepi8_epi16(_mm_loadl_epi64(static_cast<const __m128i*>(source)));
    return _mm256_cvtph_ps(_mm_andnot_si128(_mm_set1_epi16(0x4000), _mm_slli_epi16(widened, 7)));
  }

  static Floats load_int8(const void* source) {
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(source))));
  }

  /// Rounds once.
  static Floats multiply_add(Floats left, Floats right, Floats addend) { return _mm256_fmadd_ps(left, right, addend); }
  /// Both pass on a NaN in `second`.
  static Floats max(Floats first, Floats second) { return _mm256_max_ps(first, second); }
  static Floats min(Floats first, Floats second) { return _mm256_min_ps(first, second); }

  static bool any_greater(Floats left, Floats right) {
    return _mm256_movemask_ps(_mm256_cmp_ps(left, right, _CMP_GT_OQ)) != 0;
  }

  /// Combines all the lanes, in an order of its own.
  template <typename Combine>
  static float fold(Floats values, const Combine& combine) {
    values = combine(values, _mm256_permute2f128_ps(values, values, 1));
    values = combine(values, _mm256_permute_ps(values, 0x4e));
    return combine(values, _mm256_permute_ps(values, 0xb1))[0];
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

  /// To the nearest. Any value will do for what is out of range.
  static Ints round(Floats values) { return Ints(_mm256_cvtps_epi32(values)); }

  static void store_shorts(void* destination, Ints values) {
    _mm_storeu_si128(static_cast<__m128i*>(destination), to_shorts(values));
  }
  static void store_bytes(void* destination, Ints values) {
    const __m128i shorts = to_shorts(values);
    _mm_storel_epi64(static_cast<__m128i*>(destination), _mm_packs_epi16(shorts, shorts));
  }

  // A pair is two signed 16-bit numbers, and a quad four signed bytes.

  using Pairs = __m256i;
  static Pairs load_pairs(const void* source) { return _mm256_loadu_si256(static_cast<const __m256i*>(source)); }
  static Pairs splat_pair(const void* source) { return _mm256_broadcastd_epi32(_mm_loadu_si32(source)); }
  static Ints splat_quad(const void* source) { return Ints(splat_pair(source)); }

  /// Adds each lane's two products. A sum may wrap on its way.
  static Ints add_pair_products(Ints sums, Pairs left, Pairs right) {
    // Left to itself, GCC regroups these additions and spills the sums.
    Ints products = Ints(_mm256_madd_epi16(left, right));
    asm("vpaddd %1, %0, %0" : "+x"(sums) : "x"(products));
    return sums;
  }

  /// Whether `high_nibbles` leaves each byte whole, so that its products are 16 times the high nibble's plus the low's.
  static constexpr bool kHighIncludesLow = false;
  static Ints high_nibbles(Ints bytes) { return (bytes >> 4) & 0x0f0f0f0f; }

  /// Replaces each byte, which is under 16, by that entry of `table`.
  static Ints look_up(const std::uint8_t* table, Ints bytes) {
    return Ints(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_half(table)), __m256i(bytes)));
  }

  /// Whether `add_quad_products` sums in 16 bits, which hold eight steps, for `widen` to add up.
  static constexpr bool kNarrowSums = true;
  static Ints add_quad_products(Ints sums, Ints nibbles, Ints quads) {
    Ints products = Ints(_mm256_maddubs_epi16(__m256i(nibbles), __m256i(quads)));
    asm("vpaddw %1, %0, %0" : "+x"(sums) : "x"(products));
    return sums;
  }
  static Ints widen(Ints sums) { return Ints(_mm256_madd_epi16(__m256i(sums), _mm256_set1_epi16(1))); }

 private:
  static __m128i to_shorts(Ints values) {
    return _mm_packs_epi32(_mm256_castsi256_si128(__m256i(values)), _mm256_extracti128_si256(__m256i(values), 1));
  }
  static __m128i load_half(const void* source) { return _mm_loadu_si128(static_cast<const __m128i*>(source)); }
};

}  // namespace tailrace::cpu
