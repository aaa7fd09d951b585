// The passes over rows around the grouped GEMMs.
#include "cuda/experts/routing.cuh"

namespace tailrace::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpLanes;

/// A block takes one row. The order of an expert's members varies from run to run, and no result depends on it.
template <typename T>
__global__ void __launch_bounds__(kThreads) route_kernel(const __grid_constant__ Mixture mixture) {
  const ExpertScratch& scratch = mixture.scratch;
  const int row = blockIdx.x;
  let_next_kernel_start();
  wait_for_inputs();
  if (warp_index() > 0) {
    normalize_row<T, kWarps>(mixture, row, reinterpret_cast<uint2*>(element_at<T>(scratch.normed, row, 0)),
                             mixture.residual.width / 4);
    return;
  }
  const int expert = choose_experts(mixture, row, mixture.routing.chosen);
  const int own = held_number(mixture, expert);
  const int place = own >= 0 ? atomicAdd(element_at<int>(scratch.counts, 0, own), 1) : 0;
  const float weight = weigh_choice(mixture, row, expert);
  const int pair = row * mixture.routing.taken() + lane_index();
  if (lane_index() < mixture.routing.taken()) static_cast<ExpertChoice*>(scratch.choices.data)[pair] = {own, weight};
  if (own >= 0) *element_at<int>(scratch.members, own, place) = pair;
}

struct LogArguments {
  Mixture mixture;
  Batch batch;
  RouteLog log;
  int first_column;
};

/// A warp takes one row. It lets no kernel start early, so those around it stay ordered as they were without it.
__global__ void __launch_bounds__(kWarpLanes) log_kernel(const __grid_constant__ LogArguments arguments) {
  const int chosen = arguments.mixture.routing.chosen;
  wait_for_inputs();
  const int expert = choose_experts(arguments.mixture, blockIdx.x, chosen);
  if (lane_index() >= chosen) return;
  arguments.log.write(arguments.batch, blockIdx.x, arguments.first_column + lane_index(), expert);
}

/// A thread takes one quad of one row.
template <typename T>
__global__ void __launch_bounds__(kThreads) combine_kernel(const __grid_constant__ Mixture mixture) {
  constexpr int kTurnChoices = 11;
  const ExpertScratch& scratch = mixture.scratch;
  const int row = blockIdx.x;
  const int column = 4 * (blockIdx.y * kThreads + threadIdx.x);
  const int taken = mixture.routing.taken();
  let_next_kernel_start();
  wait_for_inputs();
  if (row == 0 && blockIdx.y == 0) {
    for (int index = threadIdx.x; index < ExpertScratch::kGemms + mixture.held; index += kThreads) {
      *element_at<int>(scratch.counts, 0, index) = 0;
      mixture.progress()[index] = 0;
    }
  }
  if (column >= mixture.residual.width) return;
  float4 sum = first_term(mixture, row, column);
#pragma unroll 1
  for (int first = 0; first < taken; first += kTurnChoices) {
    ExpertChoice choices[kTurnChoices];
    uint2 terms[kTurnChoices];
    // Terms are loaded before it is known which are this rank's, so that the two loads overlap.
#pragma unroll
    for (int index = 0; index < kTurnChoices; ++index) {
      const int pair = row * taken + first + index;
      if (first + index >= taken) continue;
      choices[index] = static_cast<const ExpertChoice*>(scratch.choices.data)[pair];
      terms[index] = *reinterpret_cast<const uint2*>(element_at<T>(scratch.terms, pair, column));
    }
#pragma unroll
    for (int index = 0; index < kTurnChoices; ++index) {
      if (choices[index].expert >= 0) sum = sum + unpack_quad<T>(terms[index]) * choices[index].weight;
    }
  }
  *reinterpret_cast<float4*>(element_at<float>(mixture.residual, row, column)) = sum;
}

struct OrderArguments {
  GroupedGemm gemm;
  const ExpertChoice* choices;
  Rows ordered;
};

/// A block takes one pair.
__global__ void __launch_bounds__(kThreads) order_kernel(const __grid_constant__ OrderArguments arguments) {
  extern __shared__ __align__(16) uint16_t row[];
  const auto& [bank, input, sharers, output] = arguments.gemm;
  const int pair = blockIdx.x;
  let_next_kernel_start();
  wait_for_inputs();
  const int expert = arguments.choices[pair].expert;
  if (expert < 0) return;
  const auto* vectors = reinterpret_cast<const uint4*>(element_at<uint16_t>(input, pair / sharers, 0));
  for (int vector = threadIdx.x; vector < input.width / kVectorValues; vector += kThreads) {
    reinterpret_cast<uint4*>(row)[vector] = vectors[vector];
  }
  __syncthreads();
  const int32_t* order = bank.first.input_order + expert * (bank.stride / sizeof(int32_t));
#pragma unroll 4
  for (int column = threadIdx.x; column < input.width; column += kThreads) {
    *element_at<uint16_t>(arguments.ordered, pair, column) = row[__ldg(order + column)];
  }
}

}  // namespace

void route_rows(Launcher& launcher, const Mixture& mixture) {
  with_type(mixture.scratch.normed.type, [&]<typename T>(T) {
    launcher.launch(route_kernel<T>, {dim3(mixture.residual.count), kThreads}, mixture);
  });
}

void log_routes(Launcher& launcher, const Mixture& mixture, const Batch& batch, const RouteLog& log, int first_column) {
  launcher.launch(log_kernel, {dim3(mixture.scores.count), kWarpLanes}, {mixture, batch, log, first_column});
}

void combine_terms(Launcher& launcher, const Mixture& mixture) {
  const dim3 blocks(mixture.residual.count, ceil_div(mixture.residual.width / 4, kThreads));
  with_type(mixture.scratch.terms.type, [&]<typename T>(T) {
    launcher.launch(combine_kernel<T>, {blocks, kThreads}, mixture);
  });
}

void order_inputs(Launcher& launcher, const Mixture& mixture, const GroupedGemm& gemm, const Rows& ordered) {
  launcher.launch(order_kernel, {dim3(mixture.pairs()), kThreads, static_cast<int>(gemm.input.row_bytes())},
                  {gemm, static_cast<const ExpertChoice*>(mixture.scratch.choices.data), ordered});
}

}  // namespace tailrace::cuda
