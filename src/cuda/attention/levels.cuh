// Rounding heads for a quantised cache, and reading them back. The CPU follows the same rule, in cpu/cache_rounding.h.
// Neighbouring lanes hold a head, eight dimensions each, and the whole warp must call what takes a `Part`.
#pragma once

#include "cuda/primitives.cuh"
#include "cuda/sizes/page_layout.h"

namespace tailrace::cuda {

struct Part {
  float values[kVectorValues];

  template <typename T>
  static __device__ __forceinline__ Part unpack(uint4 vector) {
    const float4 low = unpack_quad<T>({vector.x, vector.y});
    const float4 high = unpack_quad<T>({vector.z, vector.w});
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
  }

  template <typename T>
  __device__ __forceinline__ uint4 pack() const {
    return {pack_pair<T>(values[0], values[1]), pack_pair<T>(values[2], values[3]), pack_pair<T>(values[4], values[5]),
            pack_pair<T>(values[6], values[7])};
  }
};

/// The Hadamard rotation of queries and keys.
template <int kHeadDim>
__device__ __forceinline__ Part spread(Part part) {
#pragma unroll
  for (int distance = 1; distance < kHeadDim; distance *= 2) {
    const Part before = part;
#pragma unroll
    for (int i = 0; i < kVectorValues; ++i) {
      const bool in_lane = distance < kVectorValues;
      const bool upper = (in_lane ? i & distance : lane_index() & distance / kVectorValues) != 0;
      const float other = in_lane ? before.values[(i ^ distance) % kVectorValues]
                                  : __shfl_xor_sync(kAllLanes, before.values[i], distance / kVectorValues);
      part.values[i] = fmaf(before.values[i], upper ? -1.0F : 1.0F, other);
    }
  }
#pragma unroll
  for (float& value : part.values)
    value = __fmul_rn(value, kHeadDim == 64 ? 0.125F : kHeadDim == 128 ? 0.08838834764831845F : 0.0625F);
  return part;
}

/// A lane's share of a row of the cache. With fewer than 16 bits, the lanes whose fields share a vector all have it.
template <typename T>
struct CacheRow {
  uint4 vector;
  T scale;
};

/// Levels are stored without a sign, the lowest as zero.
template <typename T, int kHeadDim>
__device__ __forceinline__ CacheRow<T> round_for_cache(const Part& part, int bits) {
  if (bits == 16) return {part.pack<T>(), {}};
  // With the sign last, these order as magnitudes do, and NaN comes above all.
  uint32_t peak = 0;
#pragma unroll
  for (const float value : part.values)
    peak = max(peak, __funnelshift_l(__float_as_uint(value), __float_as_uint(value), 1));
#pragma unroll
  for (int distance = 1; distance < kHeadDim / kVectorValues; distance *= 2) {
    peak = max(peak, __shfl_xor_sync(kAllLanes, peak, distance));
  }
  const float middle = bits == 8 ? 128 : 8;
  const T scale(__uint_as_float(__funnelshift_r(peak, peak, 1)) * (bits == 8 ? -1.0F / 128 : -1.0F / 8));
  const float inverse = static_cast<float>(scale) == 0 ? 0 : __frcp_rn(static_cast<float>(scale));
  const auto level = [&](int i) {
    const float nearest = rintf(fminf(middle - 1, fmaxf(-middle, __fmul_rn(part.values[i], inverse))));
    return static_cast<uint32_t>(nearest + middle);
  };
  uint32_t words[4];
#pragma unroll
  for (int word = 0; word < 4; ++word) {
    words[word] = (level(2 * word) | level(2 * word + 1) << 16) << (lane_index() * bits % 16);
    words[word] |= __shfl_xor_sync(kAllLanes, words[word], 1);
    if (bits == 4) words[word] |= __shfl_xor_sync(kAllLanes, words[word], 2);
  }
  return {{words[0], words[1], words[2], words[3]}, scale};
}

/// Writes row `row`, counted through keys and then values, to a page. `vector` is the lane's place in its head.
template <typename T>
__device__ __forceinline__ void store_row(const GpuPage& layout, std::byte* page, int row, int vector,
                                          const CacheRow<T>& rounded) {
  const int offset = vector * layout.bits;
  if (offset % 16 == 0) *reinterpret_cast<uint4*>(page + row * layout.row_bytes() + offset) = rounded.vector;
  if (layout.quantized() && vector == 0) reinterpret_cast<T*>(page + layout.scales_offset())[row] = rounded.scale;
}

/// One field of each half of `word`, times the pair of `scales`, as a pair of T. Only the product is rounded.
template <typename T, int kBits>
__device__ __forceinline__ uint32_t restore_pair(uint32_t word, int field, uint32_t scales) {
  if constexpr (kBits == 16) {
    return word;
  } else {
    using Pair = std::conditional_t<kIsHalf<T>, half2, __nv_bfloat162>;
    constexpr uint32_t kBoth = 0x10001;
    // The power of two whose last place is 1.
    constexpr uint32_t kBase = (kIsHalf<T> ? 0x6400 : 0x4300) * kBoth;
    const auto over_base = [](uint32_t bits, uint32_t mask) {
      uint32_t result;
      asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(bits), "r"(mask), "r"(kBase));
      return result;
    };
    const uint32_t shifted = word >> (kBits * field);
    uint32_t raised;
    uint32_t zero = kBase | (kBoth << (kBits - 1));
    if constexpr (kBits == 4) {
      raised = over_base(shifted, 0xf * kBoth);
    } else if constexpr (kIsHalf<T>) {
      raised = __byte_perm(word, kBase, field == 0 ? 0x5250 : 0x5351);
    } else {
      // bfloat16 has room for seven bits. Where the eighth is clear, the base to be taken away is doubled.
      raised = over_base(shifted, 0x7f * kBoth);
      zero = over_base(~shifted, 0x80 * kBoth);
    }
    return bits_as<uint32_t>(__hmul2(__hsub2(bits_as<Pair>(raised), bits_as<Pair>(zero)), bits_as<Pair>(scales)));
  }
}

}  // namespace tailrace::cuda
