#pragma once

#include <arm_neon.h>

#include <cstdint>

namespace tailrace::cpu {

/// The primitives that cpu/avx2/primitives.h describes, for 64-bit Arm with the dot-product extension.
struct Neon {
  static constexpr int kLanes = 4;
  static constexpr int kTileRows = 8;
  static constexpr int kNibbleRows = 6;
  using Floats = float32x4_t;
  using Ints = int32x4_t;

  static Floats splat(float value) { return vdupq_n_f32(value); }
  static Floats load(const void* source) { return read<Floats>(source); }
  static void store(float* destination, Floats values) { __builtin_memcpy(destination, &values, sizeof values); }
  static Floats load_f16(const void* source) { return vcvt_f32_f16(read<float16x4_t>(source)); }
  static Floats load_bf16(const void* source) { return Floats(vshll_n_u16(read<uint16x4_t>(source), 16)); }
  static Floats load_e4m3(const void* source) {
    const int16x4_t shifted = vget_low_s16(vshll_n_s8(vreinterpret_s8_s32(vdup_n_s32(read<std::int32_t>(source))), 7));
    return vcvt_f32_f16(vreinterpret_f16_s16(vbic_s16(shifted, vdup_n_s16(0x4000))));
  }
  static Floats load_int8(const void* source) {
    const int16x8_t widened = vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(read<std::int32_t>(source))));
    return vcvtq_f32_s32(vmovl_s16(vget_low_s16(widened)));
  }

  static Floats multiply_add(Floats left, Floats right, Floats addend) { return vfmaq_f32(addend, left, right); }
  static Floats max(Floats first, Floats second) { return vmaxq_f32(first, second); }
  static Floats min(Floats first, Floats second) { return vminq_f32(first, second); }
  static bool any_greater(Floats left, Floats right) { return vmaxvq_u32(vcgtq_f32(left, right)) != 0; }

  template <typename Combine>
  static float fold(Floats values, const Combine& combine) {
    values = combine(values, vextq_f32(values, values, 2));
    return combine(values, vrev64q_f32(values))[0];
  }

  static void transpose(Floats (&rows)[kLanes]) {
    const float32x4x2_t even = vzipq_f32(rows[0], rows[2]);
    const float32x4x2_t odd = vzipq_f32(rows[1], rows[3]);
    rows[0] = vzip1q_f32(even.val[0], odd.val[0]);
    rows[1] = vzip2q_f32(even.val[0], odd.val[0]);
    rows[2] = vzip1q_f32(even.val[1], odd.val[1]);
    rows[3] = vzip2q_f32(even.val[1], odd.val[1]);
  }

  static Ints round(Floats values) { return vcvtnq_s32_f32(values); }
  static void store_shorts(void* destination, Ints values) {
    const int16x4_t shorts = vmovn_s32(values);
    __builtin_memcpy(destination, &shorts, sizeof shorts);
  }
  static void store_bytes(void* destination, Ints values) {
    const int8x8_t bytes = vmovn_s16(vcombine_s16(vmovn_s32(values), vdup_n_s16(0)));
    __builtin_memcpy(destination, &bytes, kLanes);
  }

  /// The first of each pair, and the second.
  using Pairs = int16x4x2_t;
  static Pairs load_pairs(const void* source) { return vld2_s16(static_cast<const std::int16_t*>(source)); }
  static int16x4_t splat_pair(const void* source) { return int16x4_t(vdup_n_s32(read<std::int32_t>(source))); }
  static Ints splat_quad(const void* source) { return vdupq_n_s32(read<std::int32_t>(source)); }

  static Ints add_pair_products(Ints sums, Pairs left, int16x4_t right) {
    return vmlal_lane_s16(vmlal_lane_s16(sums, left.val[0], right, 0), left.val[1], right, 1);
  }

  static constexpr bool kHighIncludesLow = false;
  static Ints high_nibbles(Ints bytes) { return Ints(vshrq_n_u8(uint8x16_t(bytes), 4)); }
  static Ints look_up(const std::uint8_t* table, Ints bytes) {
    return Ints(vqtbl1q_u8(vld1q_u8(table), uint8x16_t(bytes)));
  }

  static constexpr bool kNarrowSums = false;
  static Ints add_quad_products(Ints sums, Ints nibbles, Ints quads) {
    return vdotq_s32(sums, int8x16_t(nibbles), int8x16_t(quads));
  }

 private:
  template <typename Value>
  static Value read(const void* source) {
    Value value;
    __builtin_memcpy(&value, source, sizeof value);
    return value;
  }
};

}  // namespace tailrace::cpu
