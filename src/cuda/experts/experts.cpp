#include "cuda/experts/experts.h"

#include <vector>

namespace tailrace::cuda {
namespace {

using Matrices = std::vector<std::shared_ptr<const Matrix>>;

/// See `GpuWeightList::add_experts`.
MatrixBank bank_of(const Matrices& matrices, bool gated) {
  if (matrices.empty()) return {};
  PackedMatrix first = packed_of(*matrices.front());
  // A gated matrix is packed with its outputs alternating, so one that is stored that way needs only the mark.
  first.gated = gated;
  return {first, matrices.size() > 1 ? static_cast<std::size_t>(packed_of(*matrices[1]).weights - first.weights) : 0,
          GateCurve::of(first.gating)};
}

bool is_reordered(const MatrixBank& gate_ups, const MatrixBank& downs) {
  return gate_ups.first.input_order != nullptr || downs.first.input_order != nullptr;
}

/// Each pair then reads its expert by itself, which beats sorting only while few of them read the same one.
bool experts_take_gemv(const GpuLimits& limits, const Mixture& mixture, const MatrixBank& gate_ups,
                       const MatrixBank& downs) {
  constexpr int kMostRows = 8;
  constexpr int kMostWidth = 16384;
  // Hopper's tiles take longer to start, but then read faster.
  constexpr std::size_t kMostHopperBytes = 200'000'000;
  if (mixture.batch_invariant || mixture.residual.width > kMostWidth || mixture.routing.taken() > kMostGemvChoices ||
      is_reordered(gate_ups, downs)) {
    return false;
  }
  const int rows = mixture.residual.count;
  const std::size_t bytes = mixture.pairs() * (gate_ups.first.weight_bytes() + downs.first.weight_bytes());
  return rows == 1 || (rows <= kMostRows && 2 * rows * mixture.routing.chosen <= mixture.routing.experts &&
                       (!limits.hopper || bytes <= kMostHopperBytes));
}

}  // namespace

void GpuExperts::mix(const Rows& residual, const ExpertSet& set, const MixOptions& options) {
  if (residual.count == 0) return;
  queue_.select();
  Launcher& launcher = queue_.launcher();
  Arena arena = scratch_;
  const ExpertScratch scratch = ExpertScratch::carve(arena, set, residual.count, compute_type_);
  const Mixture mixture{.residual = residual,
                        .routing = set.routing,
                        .first_expert = set.first,
                        .held = set.held(),
                        .scores = options.scores,
                        .choice_biases = values_of(set.choice_biases.get()),
                        .expert_scales = values_of(set.expert_scales.get()),
                        .norm_weight = quads_of(options.norm->weight.get()),
                        .norm_epsilon = options.norm->epsilon,
                        .shared = options.shared,
                        .accumulate = options.accumulate,
                        .batch_invariant = options.batch_invariant,
                        .scratch = scratch};
  const MatrixBank gate_ups = bank_of(set.gate_ups, true);
  const MatrixBank downs = bank_of(set.downs, false);
  if (set.held() > 0 && experts_take_gemv(launcher.limits(), mixture, gate_ups, downs)) {
    mix_by_gemv(launcher, mixture, gate_ups, downs);
    return;
  }
  route_rows(launcher, mixture);
  if (set.held() > 0) {
    const GroupedGemm first{gate_ups, scratch.normed, set.routing.taken(), scratch.gated};
    const GroupedGemm second{downs, scratch.gated, 1, scratch.terms};
    if (!launcher.limits().hopper || is_reordered(gate_ups, downs) ||
        !both_grouped_gemms_sm90(launcher, tensor_maps_, mixture, {first, second})) {
      multiply(mixture, first, scratch.terms);
      multiply(mixture, second, scratch.gated);
    }
  }
  combine_terms(launcher, mixture);
}

void GpuExperts::log_routes(const Batch& batch, const ExpertSet& set, const Rows& scores, const RouteLog& log,
                            int first_column) {
  if (scores.count == 0) return;
  queue_.select();
  Mixture mixture;
  mixture.routing = set.routing;
  mixture.scores = scores;
  mixture.choice_biases = values_of(set.choice_biases.get());
  cuda::log_routes(queue_.launcher(), mixture, batch, log, first_column);
}

void GpuExperts::multiply(const Mixture& mixture, GroupedGemm gemm, const Rows& spare) {
  Launcher& launcher = queue_.launcher();
  if (gemm.bank.first.input_order != nullptr) {
    order_inputs(launcher, mixture, gemm, spare);
    gemm.input = spare;
    gemm.sharers = 1;
  }
  if (launcher.limits().hopper) {
    grouped_gemm_sm90(launcher, tensor_maps_, mixture, gemm);
  } else {
    grouped_gemm_sm80(launcher, mixture, gemm);
  }
}

}  // namespace tailrace::cuda
