#include "cuda/experts/experts.h"

#include <vector>

#include "cuda/experts/kernels.h"

namespace tailrace::cuda {
namespace {

using Matrices = std::vector<std::shared_ptr<const Matrix>>;

/// The loader lays out matrices one after another, so those of one shape are evenly spaced.
MatrixBank bank_of(const Matrices& matrices) {
  const PackedMatrix& first = packed_of(*matrices.front());
  return {first, matrices.size() > 1 ? static_cast<std::size_t>(packed_of(*matrices[1]).weights - first.weights) : 0};
}

/// Each pair then reads its expert by itself, which beats sorting only while few of them read the same one.
bool is_few(const Mixture& mixture, const MatrixBank& gate_ups, const MatrixBank& downs) {
  constexpr int kMostRows = 8;
  constexpr int kMostWidth = 16384;
  const int rows = mixture.residual.count;
  return (rows == 1 || (rows <= kMostRows && 2 * mixture.pairs() <= mixture.routing.experts)) &&
         mixture.residual.width <= kMostWidth && gate_ups.first.input_order == nullptr &&
         downs.first.input_order == nullptr;
}

class CardExperts final : public ExpertOps {
 public:
  explicit CardExperts(CardQueue& queue) : queue_(queue) {}

  void mix(const Rows& residual, const ExpertSet& set, const MixOptions& options,
           const ExpertScratch& scratch) override {
    if (residual.count == 0) return;
    queue_.select();
    Launcher& launcher = queue_.launcher();
    const Mixture mixture{.residual = residual,
                          .routing = set.routing,
                          .first_expert = set.first,
                          .held = set.held(),
                          .scores = options.scores,
                          .norm_weight = quads_of(options.norm->weight.get()),
                          .norm_epsilon = options.norm->epsilon,
                          .shared = options.shared,
                          .accumulate = options.accumulate,
                          .scratch = scratch};
    const MatrixBank gate_ups = set.held() > 0 ? bank_of(set.gate_ups) : MatrixBank{};
    const MatrixBank downs = set.held() > 0 ? bank_of(set.downs) : MatrixBank{};
    if (set.held() > 0 && !options.batch_invariant && is_few(mixture, gate_ups, downs)) {
      mix_few_rows(launcher, mixture, gate_ups, downs);
      return;
    }
    route_rows(launcher, mixture);
    if (set.held() > 0) {
      multiply(mixture, {gate_ups, scratch.normed, set.routing.chosen, scratch.gated}, scratch.terms);
      multiply(mixture, {downs, scratch.gated, 1, scratch.terms}, scratch.gated);
    }
    combine_terms(launcher, mixture);
  }

 private:
  /// `spare` has a row for each pair, as wide as the input.
  void multiply(const Mixture& mixture, GroupedProduct product, const Rows& spare) {
    Launcher& launcher = queue_.launcher();
    if (product.bank.first.input_order != nullptr) {
      order_inputs(launcher, mixture, product, spare);
      product.input = spare;
      product.sharers = 1;
    }
    if (launcher.limits().hopper) {
      multiply_groups_sm90(launcher, mixture, product);
    } else {
      multiply_groups_sm80(launcher, mixture, product);
    }
  }

  CardQueue& queue_;
};

}  // namespace

std::shared_ptr<ExpertOps> create_expert_ops(CardQueue& queue) { return std::make_shared<CardExperts>(queue); }

}  // namespace tailrace::cuda
