// What comes before and after the experts' GEMMs, for one row. A block's first warp chooses the row's experts while
// the others normalise it.
#pragma once

#include "cuda/experts/kernels.h"
#include "cuda/linear/epilogue.cuh"

namespace tailrace::cuda {

/// Orders as the scores do, with NaN highest. No score has the key 0.
__device__ __forceinline__ uint32_t key_of_score(float score) {
  const uint32_t bits = __float_as_uint(__fadd_rn(score, 0));
  return bits >> 31 != 0 ? ~bits : bits | 0x80000000U;
}

__device__ __forceinline__ float score_of_key(uint32_t key) {
  return __uint_as_float(key >> 31 != 0 ? key & 0x7fffffffU : ~key);
}

template <int kLaneExperts>
__device__ __forceinline__ ExpertChoice choose_among(const Mixture& mixture, int row) {
  const Routing& routing = mixture.routing;
  const int lane = lane_index();
  float scores[kLaneExperts];
#pragma unroll
  for (int index = 0; index < kLaneExperts; ++index) {
    const int expert = lane * kLaneExperts + index;
    // Past L1, since a kernel may call this before it waits for its inputs.
    scores[index] = expert < routing.experts ? __ldcg(element_at<float>(mixture.scores, row, expert)) : -INFINITY;
  }
  const bool is_shared = routing.has_shared && lane == routing.chosen;
  const float shared_score = is_shared ? __ldcg(element_at<float>(mixture.scores, row, routing.experts)) : 0;
  uint32_t keys[kLaneExperts];
#pragma unroll
  for (int index = 0; index < kLaneExperts; ++index) keys[index] = key_of_score(scores[index]);

  int expert = -1;
  float score = -INFINITY;
#pragma unroll 1
  for (int place = 0; place < routing.chosen; ++place) {
    uint32_t own_best = 0;
#pragma unroll
    for (const uint32_t key : keys) own_best = max(own_best, key);
    const uint32_t best = __reduce_max_sync(kAllLanes, own_best);
    int own_first = 0;
#pragma unroll
    for (int index = kLaneExperts - 1; index >= 0; --index) own_first = keys[index] == own_best ? index : own_first;
    const int winner = __reduce_min_sync(kAllLanes, own_best == best ? lane * kLaneExperts + own_first : kMaxExperts);
#pragma unroll
    for (int index = 0; index < kLaneExperts; ++index) {
      if (lane * kLaneExperts + index == winner) keys[index] = 0;
    }
    if (lane == place) {
      expert = winner;
      score = score_of_key(best);
    }
  }

  const float highest = __shfl_sync(kAllLanes, score, 0);
  const auto mass_of = [&](float value) { return fast_exp2((value - highest) * kLog2E); };
  float mass = mass_of(score);
  if (!routing.renormalized) {
    mass = 0;
#pragma unroll
    for (const float each : scores) mass += mass_of(each);
  }
  expert -= mixture.first_expert;
  const float weight = __fdividef(mass_of(score), warp_sum(mass));
  if (is_shared) return {routing.experts, times_sigmoid(1, shared_score)};
  return {expert >= 0 && expert < mixture.held ? expert : -1, weight};
}

/// For a whole warp. Lane i gets the row's choice number i, or none.
__device__ __forceinline__ ExpertChoice choose_experts(const Mixture& mixture, int row) {
  constexpr int kMost = kMaxExperts / kWarpLanes;
  return mixture.routing.experts <= kMaxExperts / 2 ? choose_among<kMost / 2>(mixture, row)
                                                    : choose_among<kMost>(mixture, row);
}

/// For all of a block's kWarps warps but the first. Writes the normed row, then zeros up to `padded_quads`.
template <typename T, int kWarps>
__device__ __forceinline__ void normalize_row(const Mixture& mixture, int row, uint2* normed, int padded_quads) {
  constexpr int kThreads = (kWarps - 1) * kWarpLanes;
  constexpr int kTurnQuads = 4;
  __shared__ float of_warps[kWarps];
  const auto* input = reinterpret_cast<const float4*>(element_at<float>(mixture.residual, row, 0));
  const int quads = mixture.residual.width / 4;
  const auto load_turn = [&](const float4* from, int first, float4(&values)[kTurnQuads]) {
#pragma unroll
    for (int index = 0; index < kTurnQuads; ++index) {
      values[index] = first + index * kThreads < quads ? from[first + index * kThreads] : float4{};
    }
  };
  float4 values[kTurnQuads];
  float4 weights[kTurnQuads];
  const int own_first = threadIdx.x - kWarpLanes;
  load_turn(mixture.norm_weight, own_first, weights);
  float squares = 0;
#pragma unroll 1
  for (int first = own_first; first < quads; first += kTurnQuads * kThreads) {
    load_turn(input, first, values);
#pragma unroll
    for (const float4 value : values) squares += sum_of_squares(value);
  }
  squares = warp_sum(squares);
  if (lane_index() == 0) of_warps[threadIdx.x / kWarpLanes] = squares;
  asm volatile("bar.sync 1, %0;" ::"n"(kThreads) : "memory");
  squares = 0;
#pragma unroll
  for (int warp = 1; warp < kWarps; ++warp) squares += of_warps[warp];
  const float scale = rsqrtf(squares / mixture.residual.width + mixture.norm_epsilon);
#pragma unroll 1
  for (int first = own_first; first < padded_quads; first += kTurnQuads * kThreads) {
    load_turn(input, first, values);
    if (first != own_first) load_turn(mixture.norm_weight, first, weights);
#pragma unroll
    for (int index = 0; index < kTurnQuads; ++index) {
      const int quad = first + index * kThreads;
      if (quad < padded_quads) normed[quad] = pack_quad<T>(values[index] * scale * weights[index]);
    }
  }
}

/// What the chosen experts' terms are added to.
__device__ __forceinline__ float4 first_term(const Mixture& mixture, int row, int column) {
  const auto quad_of = [&](const Rows& rows) {
    return *reinterpret_cast<float4*>(element_at<float>(rows, row, column));
  };
  const float4 old = mixture.accumulate ? quad_of(mixture.residual) : float4{};
  if (mixture.shared.count == 0) return old;
  const float score = *element_at<float>(mixture.scores, row, mixture.routing.experts);
  return old + quad_of(mixture.shared) * times_sigmoid(1, score);
}

}  // namespace tailrace::cuda
