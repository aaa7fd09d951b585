// Reading heads from a step's rows and from the cache.
#pragma once

#include "cuda/attention/kernels.h"
#include "cuda/primitives.cuh"

namespace tailrace::cuda {

template <typename T, int kHeadSize>
struct Heads {
  static constexpr int kVectors = kHeadSize / kVectorValues;
  static constexpr int kRowBytes = kHeadSize * 2;
  /// From a page's keys to its values.
  static constexpr int kValuesOffset = kPageTokens * kHeadSize;

  const AttentionCall& call;

  __device__ int key_head(int kv_head) const { return call.shape.query_heads + kv_head; }
  __device__ int value_head(int kv_head) const { return key_head(kv_head) + call.shape.kv_heads; }

  __device__ const T* input(int row, int head) const {
    return static_cast<const T*>(call.qkv) +
           (static_cast<size_t>(row) * value_head(call.shape.kv_heads) + head) * kHeadSize;
  }

  __device__ T* output(int row, int head) const {
    return static_cast<T*>(call.output) + (static_cast<size_t>(row) * call.shape.query_heads + head) * kHeadSize;
  }

  __device__ T* keys(int page, int kv_head) const {
    return static_cast<T*>(call.cache) +
           (static_cast<size_t>(page) * call.shape.kv_heads + kv_head) * 2 * kValuesOffset;
  }

  __device__ uint4 load(int row, int head, int vector) const {
    return reinterpret_cast<const uint4*>(input(row, head))[vector];
  }

  /// One vector of a query or key, after RoPE.
  __device__ uint4 load_turned(int row, int head, int vector) const {
    const uint4 own = load(row, head, vector);
    const int first = vector * kVectorValues;
    const int pairs = call.rope.dimensions / 2;
    const bool interleaved = call.rope.pairing == RopePairing::interleaved;
    const float2* angles = call.plan.angles + static_cast<size_t>(row) * (kHeadSize / 2);
    if (first >= 2 * pairs) return own;
    if (pairs % kVectorValues != 0) return turn_singly(input(row, head), first, angles, pairs, interleaved);

    uint32_t words[4] = {own.x, own.y, own.z, own.w};
    if (interleaved) {
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const float2 angle = angles[first / 2 + word];
        const float2 value = unpack_pair<T>(words[word]);
        words[word] = pack_pair<T>(value.x * angle.x - value.y * angle.y, value.y * angle.x + value.x * angle.y);
      }
    } else {
      const bool upper = first >= pairs;
      const float sign = upper ? 1 : -1;
      const uint4 other = load(row, head, vector + (upper ? -pairs : pairs) / kVectorValues);
      const uint32_t partners[4] = {other.x, other.y, other.z, other.w};
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const float4 two = reinterpret_cast<const float4*>(angles + (upper ? first - pairs : first))[word];
        const float2 value = unpack_pair<T>(words[word]);
        const float2 partner = unpack_pair<T>(partners[word]);
        words[word] =
            pack_pair<T>(value.x * two.x + sign * partner.x * two.y, value.y * two.z + sign * partner.y * two.w);
      }
    }
    return {words[0], words[1], words[2], words[3]};
  }

 private:
  /// For the rare rotary width whose halves are not whole vectors.
  static __device__ uint4 turn_singly(const T* head, int first, const float2* angles, int pairs, bool interleaved) {
    const auto turned = [&](int index) {
      const float value = static_cast<float>(head[index]);
      if (index >= 2 * pairs) return value;
      const bool upper = interleaved ? index % 2 == 1 : index >= pairs;
      const float2 angle = angles[interleaved ? index / 2 : index - (upper ? pairs : 0)];
      const float partner = static_cast<float>(head[index + (upper ? -1 : 1) * (interleaved ? 1 : pairs)]);
      return value * angle.x + (upper ? partner : -partner) * angle.y;
    };
    uint4 result{};
#pragma unroll 1
    for (int index = first; index < first + kVectorValues; index += 2) {
      result = {result.y, result.z, result.w, pack_pair<T>(turned(index), turned(index + 1))};
    }
    return result;
  }
};

/// Calls `function` with a value of the compute type, and with the head size as a type.
template <typename Function>
void with_heads(DType compute_type, int head_size, Function function) {
  with_type(compute_type, [&](auto type) {
    if (head_size == 64) {
      function(type, std::integral_constant<int, 64>{});
    } else {
      function(type, std::integral_constant<int, 128>{});
    }
  });
}

}  // namespace tailrace::cuda
