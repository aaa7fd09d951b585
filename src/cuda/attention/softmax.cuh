// A warp's online softmax for 16 queries. Lane 4g + t holds queries g and g + 8, as `multiply_add` lays them out.
#pragma once

#include "cuda/primitives.cuh"

namespace tailrace::cuda {

/// Stands for the largest score of no keys. Being finite, it can be subtracted from itself.
inline constexpr float kNoScore = -1e30F;

template <int kKeys>
using Scores = float[kKeys / 8][4];

/// Hides, from the lane's two queries, the keys from number `visible[query]` on.
template <int kKeys>
__device__ __forceinline__ void mask_scores(Scores<kKeys>& scores, const int (&visible)[2]) {
#pragma unroll
  for (int query = 0; query < 2; ++query) {
    const int limit = visible[query] - lane_index() % 4 * 2;
#pragma unroll
    for (int tile = 0; tile < kKeys / 8; ++tile) {
      if (8 * tile >= limit) scores[tile][2 * query] = -INFINITY;
      if (8 * tile + 1 >= limit) scores[tile][2 * query + 1] = -INFINITY;
    }
  }
}

/// Hides the keys before number `start[query]`.
template <int kKeys>
__device__ __forceinline__ void mask_early_scores(Scores<kKeys>& scores, const int (&start)[2]) {
#pragma unroll
  for (int query = 0; query < 2; ++query) {
    const int limit = start[query] - lane_index() % 4 * 2;
#pragma unroll
    for (int tile = 0; tile < kKeys / 8; ++tile) {
      if (8 * tile < limit) scores[tile][2 * query] = -INFINITY;
      if (8 * tile + 1 < limit) scores[tile][2 * query + 1] = -INFINITY;
    }
  }
}

/// Brings the sums over two spans of keys, given their largest scores, to one scale. An empty span changes no bit.
struct SpanMerge {
  float largest;
  float earlier_scale;
  float later_scale;

  __device__ SpanMerge(float earlier, float later)
      : largest(fmaxf(earlier, later)),
        earlier_scale(fast_exp2(earlier - largest)),
        later_scale(fast_exp2(later - largest)) {}

  __device__ float operator()(float earlier, float later) const {
    return fmaf(earlier, earlier_scale, __fmul_rn(later, later_scale));
  }
};

/// What multiplies a query's sums, given its largest score and its sum of weights. `sink` may be null.
__device__ __forceinline__ float output_scale(float largest, float weight, const float* sink) {
  if (weight == 0) return 0;
  return 1 / (sink == nullptr ? weight : weight + fast_exp2(fmaf(*sink, kLog2E, -largest)));
}

/// The weights of 16 keys, as an A operand.
template <typename T, int kKeys>
__device__ __forceinline__ uint4 weights_operand(const Scores<kKeys>& weights, int step) {
  const float(&low)[4] = weights[2 * step];
  const float(&high)[4] = weights[2 * step + 1];
  return {pack_pair<T>(low[0], low[1]), pack_pair<T>(low[2], low[3]), pack_pair<T>(high[0], high[1]),
          pack_pair<T>(high[2], high[3])};
}

/// The warp adds up kOutputs of the dimensions.
template <int kHeadDim, int kOutputs = kHeadDim>
struct RunningAttention {
  float output[kOutputs / 8][4] = {};
  float largest[2] = {kNoScore, kNoScore};
  /// This lane's share of the sum of weights.
  float weight_sums[2] = {};
  /// What `rescale_output` must multiply by.
  float shrink[2];

  /// Turns scores into weights. `scale` is as `AttentionCall::score_scale`.
  template <int kKeys>
  __device__ __forceinline__ void weigh(Scores<kKeys>& scores, float scale) {
#pragma unroll
    for (int query = 0; query < 2; ++query) weigh_query<kKeys>(scores, query, scale);
  }

  /// Every rounding is spelt out, so that all kernels get the same bits.
  template <int kKeys>
  __device__ __forceinline__ void weigh_query(Scores<kKeys>& scores, int query, float scale) {
    float best = fmaxf(scores[0][2 * query], scores[0][2 * query + 1]);
#pragma unroll
    for (int tile = 1; tile < kKeys / 8; ++tile) {
      best = fmaxf(best, fmaxf(scores[tile][2 * query], scores[tile][2 * query + 1]));
    }
    best = fmaxf(best, __shfl_xor_sync(kAllLanes, best, 1));
    best = fmaxf(best, __shfl_xor_sync(kAllLanes, best, 2));
    best = fmaxf(best * scale, largest[query]);
    shrink[query] = fast_exp2(largest[query] - best);
    largest[query] = best;
    float sum = __fmul_rn(weight_sums[query], shrink[query]);
#pragma unroll
    for (int tile = 0; tile < kKeys / 8; ++tile) {
      float& even = scores[tile][2 * query];
      float& odd = scores[tile][2 * query + 1];
      even = fast_exp2(fmaf(even, scale, -best));
      odd = fast_exp2(fmaf(odd, scale, -best));
      sum += even + odd;
    }
    weight_sums[query] = sum;
  }

  /// Comes after `weigh`, and before its weights' values are added.
  __device__ __forceinline__ void rescale_output() {
#pragma unroll
    for (int index = 0; index < kOutputs / 2; ++index) output[index / 4][index % 4] *= shrink[index / 2 % 2];
  }

  __device__ __forceinline__ float total_weight(int query) const {
    const float pair = weight_sums[query] + __shfl_xor_sync(kAllLanes, weight_sums[query], 1);
    return pair + __shfl_xor_sync(kAllLanes, pair, 2);
  }
};

// The two GEMMs by mma.sync. Queries, keys and values lie in shared memory as rows of one head, by `swizzled_offset`.

/// The swizzle needs whole lines, so a head of 80 has spare room after it, which no MMA reads.
template <int kHeadDim>
inline constexpr int kStagedRowBytes = round_up(kHeadDim * 2, 128);

template <int kHeadDim>
__device__ __forceinline__ uint4 load_queries(uint32_t queries, int step) {
  return load_matrices(queries +
                       swizzled_offset<kStagedRowBytes<kHeadDim>>(lane_index() % 16, 2 * step + lane_index() / 16));
}

/// For kSets sets of 16 queries.
template <typename T, int kHeadDim, int kKeys, int kSets>
__device__ __forceinline__ void add_scores(Scores<kKeys> (&scores)[kSets], uint32_t queries, uint32_t keys) {
  constexpr int kBytesOf16 = 16 * kStagedRowBytes<kHeadDim>;
  const int lane = lane_index();
#pragma unroll
  for (int step = 0; step < kHeadDim / 16; ++step) {
    uint4 operands[kSets];
#pragma unroll
    for (int set = 0; set < kSets; ++set) operands[set] = load_queries<kHeadDim>(queries + set * kBytesOf16, step);
    const uint32_t own =
        keys + swizzled_offset<kStagedRowBytes<kHeadDim>>(lane / 16 * 8 + lane % 8, 2 * step + lane / 8 % 2);
#pragma unroll
    for (int pair = 0; pair < kKeys / 16; ++pair) {
      const uint4 key = load_matrices(own + pair * kBytesOf16);
#pragma unroll
      for (int set = 0; set < kSets; ++set) {
        multiply_add<T>(scores[set][2 * pair], operands[set], key.x, key.y);
        multiply_add<T>(scores[set][2 * pair + 1], operands[set], key.z, key.w);
      }
    }
  }
}

template <typename T, int kHeadDim, int kKeys, int kSets>
__device__ __forceinline__ void add_values(RunningAttention<kHeadDim> (&running)[kSets],
                                           const Scores<kKeys> (&weights)[kSets], uint32_t values) {
  const int lane = lane_index();
#pragma unroll
  for (int step = 0; step < kKeys / 16; ++step) {
    uint4 operands[kSets];
#pragma unroll
    for (int set = 0; set < kSets; ++set) operands[set] = weights_operand<T, kKeys>(weights[set], step);
#pragma unroll
    for (int pair = 0; pair < kHeadDim / 16; ++pair) {
      const uint4 value =
          load_matrices_transposed(values + step * 16 * kStagedRowBytes<kHeadDim> +
                                   swizzled_offset<kStagedRowBytes<kHeadDim>>(lane % 16, 2 * pair + lane / 16));
#pragma unroll
      for (int set = 0; set < kSets; ++set) {
        multiply_add<T>(running[set].output[2 * pair], operands[set], value.x, value.y);
        multiply_add<T>(running[set].output[2 * pair + 1], operands[set], value.z, value.w);
      }
    }
  }
}

}  // namespace tailrace::cuda
