#pragma once

// GCC 12 takes the undefined vectors inside these intrinsics for uninitialised ones.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include <cstdint>

namespace tailrace::cpu {

/// The primitives that cpu/avx2/primitives.h describes, for AVX-512 with VNNI.
struct Avx512 {
  static constexpr int kLanes = 16;
  static constexpr int kTileRows = 12;
  static constexpr int kNibbleRows = 6;
  using Floats = float __attribute__((vector_size(kLanes * sizeof(float))));
  using Ints = std::int32_t __attribute__((vector_size(kLanes * sizeof(std::int32_t))));

  static Floats splat(float value) { return _mm512_set1_ps(value); }
  static Floats load(const void* source) { return _mm512_loadu_ps(source); }
  static void store(float* destination, Floats values) { _mm512_storeu_ps(destination, values); }
  static Floats load_f16(const void* source) { return _mm512_cvtph_ps(load_half(source)); }
  static Floats load_bf16(const void* source) { return Floats(Ints(_mm512_cvtepu16_epi32(load_half(source))) << 16); }
  static Floats load_e4m3(const void* source) {
    const __m256i widened = _mm256_cvtepi8_epi16(_mm_loadu_si128(static_cast<const __m128i*>(source)));
    return _mm512_cvtph_ps(_mm256_andnot_si256(_mm256_set1_epi16(0x4000), _mm256_slli_epi16(widened, 7)));
  }
  static Floats load_int8(const void* source) {
    return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(static_cast<const __m128i*>(source))));
  }

  static Floats multiply_add(Floats left, Floats right, Floats addend) { return _mm512_fmadd_ps(left, right, addend); }
  static Floats max(Floats first, Floats second) { return _mm512_max_ps(first, second); }
  static Floats min(Floats first, Floats second) { return _mm512_min_ps(first, second); }
  static bool any_greater(Floats left, Floats right) { return _mm512_cmp_ps_mask(left, right, _CMP_GT_OQ) != 0; }

  template <typename Combine>
  static float fold(Floats values, const Combine& combine) {
    values = combine(values, _mm512_shuffle_f32x4(values, values, 0x4e));
    values = combine(values, _mm512_shuffle_f32x4(values, values, 0xb1));
    values = combine(values, _mm512_permute_ps(values, 0x4e));
    return combine(values, _mm512_permute_ps(values, 0xb1))[0];
  }

  static void transpose(Floats (&rows)[kLanes]) {
    Floats quads[kLanes];
#pragma GCC unroll 4
    for (int first = 0; first < kLanes; first += 4) {
      const Floats low = _mm512_unpacklo_ps(rows[first], rows[first + 1]);
      const Floats high = _mm512_unpackhi_ps(rows[first], rows[first + 1]);
      const Floats next_low = _mm512_unpacklo_ps(rows[first + 2], rows[first + 3]);
      const Floats next_high = _mm512_unpackhi_ps(rows[first + 2], rows[first + 3]);
      quads[first] = _mm512_shuffle_ps(low, next_low, 0x44);
      quads[first + 1] = _mm512_shuffle_ps(low, next_low, 0xee);
      quads[first + 2] = _mm512_shuffle_ps(high, next_high, 0x44);
      quads[first + 3] = _mm512_shuffle_ps(high, next_high, 0xee);
    }
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      const Floats even = _mm512_shuffle_f32x4(quads[i], quads[i + 4], 0x88);
      const Floats odd = _mm512_shuffle_f32x4(quads[i], quads[i + 4], 0xdd);
      const Floats next_even = _mm512_shuffle_f32x4(quads[i + 8], quads[i + 12], 0x88);
      const Floats next_odd = _mm512_shuffle_f32x4(quads[i + 8], quads[i + 12], 0xdd);
      rows[i] = _mm512_shuffle_f32x4(even, next_even, 0x88);
      rows[i + 4] = _mm512_shuffle_f32x4(odd, next_odd, 0x88);
      rows[i + 8] = _mm512_shuffle_f32x4(even, next_even, 0xdd);
      rows[i + 12] = _mm512_shuffle_f32x4(odd, next_odd, 0xdd);
    }
  }

  static Ints round(Floats values) { return Ints(_mm512_cvtps_epi32(values)); }
  static void store_shorts(void* destination, Ints values) {
    _mm256_storeu_si256(static_cast<__m256i*>(destination), _mm512_cvtepi32_epi16(__m512i(values)));
  }
  static void store_bytes(void* destination, Ints values) {
    _mm_storeu_si128(static_cast<__m128i*>(destination), _mm512_cvtepi32_epi8(__m512i(values)));
  }

  using Pairs = Ints;
  static Pairs load_pairs(const void* source) { return Ints(_mm512_loadu_si512(source)); }
  static Pairs splat_pair(const void* source) { return Ints(_mm512_broadcastd_epi32(_mm_loadu_si32(source))); }
  static Ints splat_quad(const void* source) { return splat_pair(source); }

  // GCC 12 spills the sums around the intrinsics of these two instructions.

  static Ints add_pair_products(Ints sums, Pairs left, Pairs right) {
    asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(left), "v"(right));
    return sums;
  }

  static constexpr bool kHighIncludesLow = true;
  static Ints high_nibbles(Ints bytes) { return bytes; }
  static Ints look_up(const void* table, Ints bytes) {
    const __m512i tables = _mm512_broadcast_i32x4(_mm_loadu_si128(static_cast<const __m128i*>(table)));
    return Ints(_mm512_shuffle_epi8(tables, __m512i(bytes)));
  }

  static constexpr bool kNarrowSums = false;
  static Ints add_quad_products(Ints sums, Ints nibbles, Ints quads) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(nibbles), "v"(quads));
    return sums;
  }

 private:
  static __m256i load_half(const void* source) { return _mm256_loadu_si256(static_cast<const __m256i*>(source)); }
};

/// For dense GEMMs alone: each lane is a pair of bf16 numbers. Assembly keeps the extension out of all other code.
struct Avx512Bf16 : Avx512 {
  static void store_bf16(void* destination, Floats values) {
    __m256i narrow;
    asm("vcvtneps2bf16 %1, %0" : "=v"(narrow) : "v"(values));
    _mm256_storeu_si256(static_cast<__m256i*>(destination), narrow);
  }

  static Floats multiply_add(Floats left, Floats right, Floats sums) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(left), "v"(right));
    return sums;
  }
};

}  // namespace tailrace::cpu
