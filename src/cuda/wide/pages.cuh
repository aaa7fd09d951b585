// The layout of a wide unit, which is that of shared memory too, so that a run of keys is one plain copy.
//
// A unit is a list of bands of 8 tokens, a band a list of boxes of 64 dimensions, and a box 8 swizzled rows. Within 32
// dimensions, pair 4t + n lies in word t of vector n. So the 8 adjacent dimensions that a lane loads of a query are its
// operands for two MMAs, and the 8 that it sums of the values are adjacent too.
//
// A masked key's weight is zero, which only hides a finite value. So the values of a run that has begun are all finite:
// its unwritten ones are zero, and a token whose value is not finite has a key that is not instead.
#pragma once

#include "cuda/primitives.cuh"
#include "cuda/wide/kernels.h"

namespace tailrace::cuda {

inline constexpr int kBandTokens = 8;
inline constexpr int kWideBoxBytes = 1024;
/// A pair of NaNs in both 16-bit types.
inline constexpr uint32_t kNanPair = 0x7fff7fffU;

template <bool kLatent>
inline constexpr int kWideBandBytes = (kWideValues + (kLatent ? kLatentRope : 0)) * 2 * kBandTokens;

/// An ordinary load, since the assembler moves one of read-only data past `wait_for_inputs`.
__device__ __forceinline__ uint4 load_weights_early(const uint4* address) {
  uint4 loaded;
  asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(loaded.x), "=r"(loaded.y), "=r"(loaded.z), "=r"(loaded.w)
               : "l"(address));
  return loaded;
}

/// Where one row of the batch is cached.
template <bool kLatent>
class WideToken {
 public:
  __device__ WideToken(const WideCall& call, int row) {
    const BatchSequence& sequence = call.batch.sequences[call.batch.rows[row].sequence];
    length_ = sequence.length;
    token_ = length_ - sequence.rows + row - sequence.first_row;
    if (is_padding()) return;
    page_ = call.batch.page(sequence.first_block + token_ / kPageTokens, call.layer.paged.column) *
            call.cache.page_stride();
  }

  __device__ bool is_padding() const { return length_ == 0; }

  /// `unit` is that of page 0.
  __device__ void store_pair(std::byte* unit, int pair, uint32_t values) const {
    *reinterpret_cast<uint32_t*>(vector_at(unit, token_, pair / 16 * 4 + pair % 4) + pair % 16 / 4 * 4) = values;
  }

  /// A warp calls this for the unit that holds the values.
  __device__ void clear_rest_of_run(std::byte* unit) const {
    if (token_ % kWideRunKeys != 0) return;
    for (int token = length_; token < token_ + kWideRunKeys; ++token) {
      for (int vector = lane_index(); vector < kWideValues / kVectorValues; vector += kWarpLanes) {
        *reinterpret_cast<uint4*>(vector_at(unit, token, vector)) = {};
      }
    }
  }

 private:
  __device__ std::byte* vector_at(std::byte* unit, int token, int vector) const {
    return unit + page_ + token % kPageTokens / kBandTokens * kWideBandBytes<kLatent> + vector / 8 * kWideBoxBytes +
           swizzled_offset<128>(token % kBandTokens, vector % 8);
  }

  int length_;
  int token_;
  std::size_t page_ = 0;
};

/// Rounds a warp's value, of which a lane has 8 pairs. If any is not finite, it gives zeros and returns false.
template <typename T>
__device__ __forceinline__ bool round_value(const float2 (&pairs)[8], uint32_t (&rounded)[8]) {
  bool is_finite = true;
#pragma unroll
  for (int index = 0; index < 8; ++index) {
    rounded[index] = pack_pair<T>(pairs[index].x, pairs[index].y);
    const float2 kept = unpack_pair<T>(rounded[index]);
    is_finite = is_finite && isfinite(kept.x) && isfinite(kept.y);
  }
  if (__all_sync(kAllLanes, is_finite)) return true;
  memset(rounded, 0, sizeof(rounded));
  return false;
}

/// The RMSNorm of a warp's kWideValues, where lane l has pairs l, l + 32 and so on. Null `weights` are ones.
__device__ __forceinline__ void normalize_pairs(float2 (&pairs)[8], const float* weights, float epsilon) {
  float squares = 0;
#pragma unroll
  for (const float2 pair : pairs) squares += pair.x * pair.x + pair.y * pair.y;
  const float scale = rsqrtf(warp_sum(squares) / kWideValues + epsilon);
#pragma unroll
  for (int index = 0; index < 8; ++index) {
    const float2 weight =
        weights == nullptr ? float2{1, 1} : reinterpret_cast<const float2*>(weights)[index * kWarpLanes + lane_index()];
    pairs[index] = {pairs[index].x * scale * weight.x, pairs[index].y * scale * weight.y};
  }
}

/// A pair's rotation in one row.
class PairTurn {
 public:
  __device__ PairTurn(const Rope& rope, const Batch& batch, int row, int pair) {
    const BatchRow& entry = batch.rows[row];
    float frequency = rope.frequencies[pair];
    // Rounded once, as a far position magnifies the last bit.
    if (const float stretch = batch.sequences[entry.sequence].rope_log2_stretch; stretch != 0) {
      frequency *= static_cast<float>(exp2(static_cast<double>(-stretch * (2 * pair) / rope.dimensions)));
    }
    sincosf(entry.position * frequency, &sine_, &cosine_);
    cosine_ *= rope.amplitude;
    sine_ *= rope.amplitude;
    first = rope.pairing == RopePairing::half_split ? pair : 2 * pair;
    second = first + (rope.pairing == RopePairing::half_split ? rope.dimensions / 2 : 1);
  }

  __device__ float2 operator()(float x, float y) const { return {x * cosine_ - y * sine_, y * cosine_ + x * sine_}; }

  /// The pair's two dimensions.
  int first;
  int second;

 private:
  float cosine_;
  float sine_;
};

}  // namespace tailrace::cuda
