// Reading heads from a step's rows and from the cache.
#pragma once

#include "cuda/attention/kernels.h"
#include "cuda/attention/levels.cuh"

namespace tailrace::cuda {

template <typename T, int kHeadDim>
struct Heads {
  static constexpr int kVectors = kHeadDim / kVectorValues;

  const AttentionCall& call;
  /// Null, or in place of the step's rows: a key, a value, and the queries from `first_query_head` on.
  T* staged = nullptr;
  int first_query_head = 0;

  __device__ int key_head(int kv_head) const { return call.shape.query_heads + kv_head; }
  __device__ int value_head(int kv_head) const { return key_head(kv_head) + call.shape.kv_heads; }

  __device__ T* input(int row, int head) const {
    if (staged != nullptr) {
      return staged + kHeadDim * (head < key_head(0) ? 2 + head - first_query_head : head < value_head(0) ? 0 : 1);
    }
    return static_cast<T*>(call.qkv) + static_cast<size_t>(row) * call.qkv_width + head * kHeadDim;
  }

  __device__ T* output(int row, int head) const {
    return static_cast<T*>(call.output) + (static_cast<size_t>(row) * call.shape.query_heads + head) * kHeadDim;
  }

  __device__ Part load(int row, int head, int vector) const {
    return Part::unpack<T>(reinterpret_cast<const uint4*>(input(row, head))[vector]);
  }

  /// One vector of a query or key after its norm, RoPE and, for a quantised cache, the Hadamard rotation. A value has
  /// only its norm, if any. The whole warp calls this, with a head in each kVectors lanes. Every rounding is spelt out,
  /// so that all kernels get the same bits.
  __device__ __forceinline__ Part load_prepared(int row, int head, int vector) const {
    const float* norm = head < call.shape.query_heads ? call.query_norm : call.key_norm;
    Part own = load(row, head, vector);
    Part part = apply_rope(own, row, head, vector, norm);
    if (call.query_norm != nullptr) {
      float squares = 0;
#pragma unroll
      for (const float value : own.values) squares = fmaf(value, value, squares);
#pragma unroll
      for (int distance = 1; distance < kVectors; distance *= 2)
        squares += __shfl_xor_sync(kAllLanes, squares, distance);
      const float scale = rsqrtf(fmaf(squares, 1.0F / kHeadDim, call.rope.norms.epsilon));
#pragma unroll
      for (float& value : part.values) value = __fmul_rn(value, scale);
      if (call.rope.norms.values) {
#pragma unroll
        for (float& value : own.values) value = __fmul_rn(value, scale);
      }
    }
    if (call.shape.numerics.cache_bits < 16) part = spread<kHeadDim>(part);
    return head < value_head(0) ? part : own;
  }

  /// The same for a query, if `call.has_simple_queries()`.
  __device__ __forceinline__ Part load_simple_query(int row, int head, int vector) const {
    return rotate_halves(load(row, head, vector), row, head, vector, nullptr);
  }

 private:
  static __device__ __forceinline__ Part weighted(Part part, const float* norm, int vector) {
    if (norm == nullptr) return part;
    const float4 quads[2] = {reinterpret_cast<const float4*>(norm)[2 * vector],
                             reinterpret_cast<const float4*>(norm)[2 * vector + 1]};
    const Part weights = bits_as<Part>(quads);
#pragma unroll
    for (int i = 0; i < kVectorValues; ++i) part.values[i] = __fmul_rn(part.values[i], weights.values[i]);
    return part;
  }

  /// `partner` is negated for the first of a pair.
  static __device__ __forceinline__ float rotated(float value, float partner, float2 angle) {
    return fmaf(value, angle.x, __fmul_rn(partner, angle.y));
  }

  /// RoPE, after the norm's weights. The norm's own factor can follow.
  __device__ __forceinline__ Part apply_rope(Part own, int row, int head, int vector, const float* norm) const {
    const int first = vector * kVectorValues;
    const int pairs = call.rope.dimensions / 2;
    const bool interleaved = call.rope.pairing == RopePairing::interleaved;
    const float2* angles = call.plan.angles + static_cast<size_t>(row) * (kHeadDim / 2);
    if (pairs % kVectorValues != 0) return rotate_singly(input(row, head), first, angles, pairs, interleaved, norm);
    if (!interleaved) return rotate_halves(own, row, head, vector, norm);
    if (first >= 2 * pairs) return weighted(own, norm, vector);

    const float4* twos = reinterpret_cast<const float4*>(angles + first / 2);
    const float4 both[2] = {twos[0], twos[1]};
    own = weighted(own, norm, vector);
    Part part;
#pragma unroll
    for (int i = 0; i < kVectorValues; ++i) {
      part.values[i] =
          rotated(own.values[i], i % 2 == 0 ? -own.values[i ^ 1] : own.values[i ^ 1], half_of(both[i / 4], i / 2));
    }
    return part;
  }

  /// Without a norm it has no branch, so the loads of several calls overlap.
  __device__ __forceinline__ Part rotate_halves(Part own, int row, int head, int vector, const float* norm) const {
    const int half = call.rope.dimensions / (2 * kVectorValues);
    const bool rotates = vector < 2 * half;
    const bool upper = vector >= half;
    const int other_vector = !rotates ? vector : upper ? vector - half : vector + half;
    const float4* twos = reinterpret_cast<const float4*>(call.plan.angles + static_cast<size_t>(row) * (kHeadDim / 2)) +
                         (rotates ? 4 * min(vector, other_vector) : 0);
    const float4 all[4] = {twos[0], twos[1], twos[2], twos[3]};
    const Part other = weighted(load(row, head, other_vector), norm, other_vector);
    own = weighted(own, norm, vector);
#pragma unroll
    for (int i = 0; i < kVectorValues; ++i) {
      const float value = rotated(own.values[i], upper ? other.values[i] : -other.values[i], half_of(all[i / 2], i));
      own.values[i] = rotates ? value : own.values[i];
    }
    return own;
  }

  static __device__ __forceinline__ float2 half_of(float4 two, int index) {
    return index % 2 == 0 ? float2{two.x, two.y} : float2{two.z, two.w};
  }

  /// For the rare rotary width whose halves are not whole vectors.
  static __device__ Part rotate_singly(const T* head, int first, const float2* angles, int pairs, bool interleaved,
                                       const float* norm) {
    const auto at = [&](int index) {
      return __fmul_rn(static_cast<float>(head[index]), norm == nullptr ? 1 : norm[index]);
    };
    Part part{};
#pragma unroll 1
    for (int index = first; index < first + kVectorValues; ++index) {
      float value = at(index);
      if (index < 2 * pairs) {
        const bool upper = interleaved ? index % 2 == 1 : index >= pairs;
        const float partner = at(index + (upper ? -1 : 1) * (interleaved ? 1 : pairs));
        value =
            rotated(value, upper ? partner : -partner, angles[interleaved ? index / 2 : index - (upper ? pairs : 0)]);
      }
      // Shifting keeps the part in registers.
#pragma unroll
      for (int i = 1; i < kVectorValues; ++i) part.values[i - 1] = part.values[i];
      part.values[kVectorValues - 1] = value;
    }
    return part;
  }
};

/// Calls `function` with a value of the compute type, and with head_dim as a type.
template <int kLargest = 256, typename Function>
void with_heads(DType compute_type, int head_dim, Function function) {
  with_type(compute_type, [&](auto type) {
    if constexpr (kLargest == 256) {
      if (head_dim == 256) return function(type, std::integral_constant<int, 256>{});
    }
    if (head_dim == 64) {
      function(type, std::integral_constant<int, 64>{});
    } else {
      function(type, std::integral_constant<int, 128>{});
    }
  });
}

}  // namespace tailrace::cuda
