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

/// Past L1, since a kernel may call this before it waits for its inputs.
__device__ __forceinline__ float score_of(const Mixture& mixture, int row, int expert) {
  return __ldcg(element_at<float>(mixture.scores, row, expert));
}

__device__ __forceinline__ float merit_of(const Mixture& mixture, int row, int expert) {
  const float score = score_of(mixture, row, expert);
  const float bias = mixture.choice_biases != nullptr ? __ldg(mixture.choice_biases + expert) : 0;
  return (mixture.routing.sigmoid ? times_sigmoid(1, score) : score) + bias;
}

/// For a whole warp: a bit for each group that is not among the best. Lane i judges group i.
__device__ __forceinline__ unsigned find_dropped_groups(const Mixture& mixture, int row, int size) {
  const Routing& routing = mixture.routing;
  const int group = min(lane_index(), routing.groups - 1);
  float first = -INFINITY;
  float second = -INFINITY;
#pragma unroll 8
  for (int index = 0; index < size; ++index) {
    const float merit = merit_of(mixture, row, group * size + index);
    second = fmaxf(second, fminf(first, merit));
    first = fmaxf(first, merit);
  }
  const uint32_t own = key_of_score(routing.sigmoid ? first + second : first);
  int betters = 0;
#pragma unroll 1
  for (int other = 0; other < routing.groups; ++other) {
    const uint32_t theirs = __shfl_sync(kAllLanes, own, other);
    betters += theirs > own || (theirs == own && other < group) ? 1 : 0;
  }
  return __ballot_sync(kAllLanes, betters >= routing.kept_groups);
}

/// Expert e is with lane e % 32, and in group e * `group_factor` / 2^20.
template <int kLaneExperts>
__device__ __forceinline__ int choose_among(const Mixture& mixture, int row, int places, unsigned dropped_groups,
                                            int group_factor) {
  const int lane = lane_index();
  uint32_t keys[kLaneExperts];
#pragma unroll
  for (int index = 0; index < kLaneExperts; ++index) {
    const int expert = min(index * kWarpLanes + lane, mixture.routing.experts - 1);
    const uint32_t key = key_of_score(merit_of(mixture, row, expert));
    const bool stands =
        expert == index * kWarpLanes + lane && (dropped_groups >> (expert * group_factor >> 20) & 1) == 0;
    keys[index] = stands ? key : 0;
  }
  int expert = -1;
#pragma unroll 1
  for (int place = 0; place < places; ++place) {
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
  return expert;
}

/// A lane holds only the best of its experts. Once that is chosen, the whole warp finds the lane's next.
__device__ __forceinline__ int choose_among_many(const Mixture& mixture, int row, int places) {
  const int lane = lane_index();
  const int experts = mixture.routing.experts;
  // No two are equal, and the first among equal merits ranks highest.
  const auto rank_of = [&](int expert) {
    const uint64_t key = key_of_score(merit_of(mixture, row, min(expert, experts - 1)));
    return expert < experts ? key << 32 | ~static_cast<uint32_t>(expert) : 0;
  };
  uint64_t own = 0;
#pragma unroll 1
  for (int first = lane; first < experts; first += kMaxGroupedExperts) {
#pragma unroll
    for (int offset = 0; offset < kMaxGroupedExperts; offset += kWarpLanes) own = max(own, rank_of(first + offset));
  }
  int expert = -1;
#pragma unroll 1
  for (int place = 0; place < places; ++place) {
    const uint64_t best = warp_max(own);
    const int winner = ~static_cast<uint32_t>(best);
    if (lane == place) expert = winner;
    uint64_t next = 0;
#pragma unroll
    for (int first = 0; first < kMaxExperts; first += kWarpLanes * kWarpLanes) {
      const uint64_t rank = rank_of(first + lane * kWarpLanes + winner % kWarpLanes);
      if (rank < best) next = max(next, rank);
    }
    next = warp_max(next);
    if (lane == winner % kWarpLanes) own = next;
  }
  return expert;
}

/// For a whole warp. Lane i gets the expert that is the row's choice number i, among all the layer's, or else -1. Only
/// the first `places` choices are made, and that of any shared expert.
__device__ __forceinline__ int choose_experts(const Mixture& mixture, int row, int places) {
  constexpr int kMost = kMaxGroupedExperts / kWarpLanes;
  const Routing& routing = mixture.routing;
  unsigned dropped = 0;
  int factor = 0;
  if (routing.groups > 1) {
    const int size = routing.experts / routing.groups;
    dropped = find_dropped_groups(mixture, row, size);
    factor = (1 << 20) / size + 1;
  }
  const int expert =
      routing.experts <= kMaxGroupedExperts / 4   ? choose_among<kMost / 4>(mixture, row, places, dropped, factor)
      : routing.experts <= kMaxGroupedExperts / 2 ? choose_among<kMost / 2>(mixture, row, places, dropped, factor)
      : routing.experts <= kMaxGroupedExperts     ? choose_among<kMost>(mixture, row, places, dropped, factor)
                                                  : choose_among_many(mixture, row, places);
  return routing.has_shared && lane_index() == routing.chosen ? routing.experts : expert;
}

/// Its number among those held, or -1.
__device__ __forceinline__ int held_number(const Mixture& mixture, int expert) {
  const int own = expert - mixture.first_expert;
  return own >= 0 && own < mixture.held ? own : -1;
}

__device__ __forceinline__ float shared_weight(const Mixture& mixture, int row) {
  return mixture.routing.gates_shared ? times_sigmoid(1, score_of(mixture, row, mixture.routing.experts)) : 1;
}

/// For a whole warp, whose lanes have all the row's choices.
__device__ __forceinline__ float weigh_choice(const Mixture& mixture, int row, int expert) {
  const Routing& routing = mixture.routing;
  const bool is_routed = lane_index() < routing.chosen;
  const float score = is_routed ? score_of(mixture, row, expert) : -INFINITY;
  const float own_scale = is_routed && mixture.expert_scales != nullptr ? __ldg(mixture.expert_scales + expert) : 1;
  const float shared = expert == routing.experts ? shared_weight(mixture, row) : 0;
  const float highest = __shfl_sync(kAllLanes, score, 0);
  const float mass = routing.sigmoid ? times_sigmoid(1, score) : fast_exp2((score - highest) * kLog2E);
  float all = mass;
  if (!routing.renormalized && !routing.sigmoid) {
    all = 0;
#pragma unroll 4
    for (int other = lane_index(); other < routing.experts; other += kWarpLanes) {
      all += fast_exp2((score_of(mixture, row, other) - highest) * kLog2E);
    }
  }
  all = routing.sigmoid && !routing.renormalized ? 1 : warp_sum(all) + kLeastMass;
  return is_routed ? __fdividef(mass, all) * routing.scale * own_scale : shared;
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

/// Asks L1 for a panel's biases and output scales.
__device__ __forceinline__ void prefetch_output_terms(const MatrixBank& bank, int expert, int panel) {
  if (panel >= bank.first.panels()) return;
  for (const float* terms : {bank.first.bias, bank.first.output_scales}) {
    if (terms == nullptr) continue;
    asm volatile("prefetch.global.L1 [%0];" ::"l"(terms + expert * (bank.stride / sizeof(float)) +
                                                  panel * kPanelOutputs + lane_index()));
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
  return mixture.shared.count == 0 ? old : old + quad_of(mixture.shared) * shared_weight(mixture, row);
}

}  // namespace tailrace::cuda
