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

/// Zeroes the keys of the experts outside the best groups. Lane i judges group i.
template <int kLaneExperts>
__device__ __forceinline__ void keep_best_groups(const Routing& routing, uint32_t (&keys)[kLaneExperts]) {
  const int lane = lane_index();
  const int size = routing.experts / routing.groups;
  const auto is_in = [&](int group, int index) {
    return static_cast<unsigned>(index * kWarpLanes + lane - group * size) < size;
  };
  uint32_t of_group = 0;
#pragma unroll 1
  for (int group = 0; group < routing.groups; ++group) {
    uint32_t first = 0;
    uint32_t second = 0;
#pragma unroll
    for (int index = 0; index < kLaneExperts; ++index) {
      const uint32_t key = is_in(group, index) ? keys[index] : 0;
      second = max(second, min(first, key));
      first = max(first, key);
    }
    uint32_t best = __reduce_max_sync(kAllLanes, first);
    if (routing.sigmoid) {
      const int holder = __ffs(__ballot_sync(kAllLanes, first == best)) - 1;
      const uint32_t next = __reduce_max_sync(kAllLanes, lane == holder ? second : first);
      best = key_of_score(score_of_key(best) + score_of_key(next));
    }
    if (lane == group) of_group = best;
  }
#pragma unroll 1
  for (int group = 0; group < routing.groups; ++group) {
    const uint32_t own = __shfl_sync(kAllLanes, of_group, group);
    const int betters = __popc(__ballot_sync(kAllLanes, of_group > own || (of_group == own && lane < group)));
#pragma unroll
    for (int index = 0; index < kLaneExperts; ++index) {
      if (betters >= routing.kept_groups && is_in(group, index)) keys[index] = 0;
    }
  }
}

/// Expert e is with lane e % 32.
template <int kLaneExperts>
__device__ __forceinline__ ExpertChoice choose_among(const Mixture& mixture, int row) {
  const Routing& routing = mixture.routing;
  const int lane = lane_index();
  // Past L1, since a kernel may call this before it waits for its inputs.
  const auto score_at = [&](int expert) { return __ldcg(element_at<float>(mixture.scores, row, expert)); };
  float scores[kLaneExperts];
  float biases[kLaneExperts];
#pragma unroll
  for (int index = 0; index < kLaneExperts; ++index) {
    const int expert = index * kWarpLanes + lane;
    scores[index] = expert < routing.experts ? score_at(expert) : -INFINITY;
    biases[index] =
        expert < routing.experts && mixture.choice_biases != nullptr ? __ldg(mixture.choice_biases + expert) : 0;
  }
  const bool is_shared = routing.has_shared && lane == routing.chosen;
  const float shared_score = is_shared && routing.gates_shared ? score_at(routing.experts) : INFINITY;
  uint32_t keys[kLaneExperts];
#pragma unroll
  for (int index = 0; index < kLaneExperts; ++index) {
    if (routing.sigmoid) scores[index] = times_sigmoid(1, scores[index]);
    keys[index] = index * kWarpLanes + lane < routing.experts ? key_of_score(scores[index] + biases[index]) : 0;
  }
  if (routing.groups > 1) keep_best_groups(routing, keys);

  int expert = -1;
#pragma unroll 1
  for (int place = 0; place < routing.chosen; ++place) {
    uint32_t own_best = keys[0];
    int own_first = lane;
#pragma unroll
    for (int index = 1; index < kLaneExperts; ++index) {
      if (keys[index] > own_best) own_first = index * kWarpLanes + lane;
      own_best = max(own_best, keys[index]);
    }
    const uint32_t best = __reduce_max_sync(kAllLanes, own_best);
    const int winner = __reduce_min_sync(kAllLanes, own_best == best ? own_first : kMaxExperts);
#pragma unroll
    for (int index = 0; index < kLaneExperts; ++index) {
      if (index * kWarpLanes + lane == winner) keys[index] = 0;
    }
    if (lane == place) expert = winner;
  }

  const float own_scale = expert >= 0 && mixture.expert_scales != nullptr ? __ldg(mixture.expert_scales + expert) : 1;
  float score = 0;
#pragma unroll
  for (int index = 0; index < kLaneExperts; ++index) {
    const float held = __shfl_sync(kAllLanes, scores[index], expert);
    if (expert >> 5 == index) score = held;
  }
  const float highest = __shfl_sync(kAllLanes, score, 0);
  const auto mass_of = [&](float value) { return routing.sigmoid ? value : fast_exp2((value - highest) * kLog2E); };
  float mass = expert >= 0 ? mass_of(score) : 0;
  if (!routing.renormalized) {
    mass = 0;
#pragma unroll
    for (const float each : scores) mass += mass_of(each);
  }
  mass = routing.sigmoid && !routing.renormalized ? 1 : warp_sum(mass) + kLeastMass;
  if (is_shared) return {routing.experts, times_sigmoid(1, shared_score)};
  expert -= mixture.first_expert;
  return {expert >= 0 && expert < mixture.held ? expert : -1,
          __fdividef(mass_of(score), mass) * routing.scale * own_scale};
}

/// For a whole warp. Lane i gets the row's choice number i, or none.
__device__ __forceinline__ ExpertChoice choose_experts(const Mixture& mixture, int row) {
  constexpr int kMost = kMaxExperts / kWarpLanes;
  if (mixture.routing.experts <= kMaxExperts / 4) return choose_among<kMost / 4>(mixture, row);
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

/// Zeros if the bank has no biases.
__device__ __forceinline__ float4 bias_quad(const MatrixBank& bank, int expert, int output) {
  if (bank.first.bias == nullptr || output >= bank.first.outputs) return {};
  return __ldg(reinterpret_cast<const float4*>(bank.first.bias + expert * (bank.stride / sizeof(float)) + output));
}

/// What the chosen experts' terms are added to.
__device__ __forceinline__ float4 first_term(const Mixture& mixture, int row, int column) {
  const auto quad_of = [&](const Rows& rows) {
    return *reinterpret_cast<float4*>(element_at<float>(rows, row, column));
  };
  const float4 old = mixture.accumulate ? quad_of(mixture.residual) : float4{};
  if (mixture.shared.count == 0) return old;
  if (!mixture.routing.gates_shared) return old + quad_of(mixture.shared);
  const float score = *element_at<float>(mixture.scores, row, mixture.routing.experts);
  return old + quad_of(mixture.shared) * times_sigmoid(1, score);
}

}  // namespace tailrace::cuda
