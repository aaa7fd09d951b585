#include "layers/mlp.h"

namespace tailrace {

Mlp::Mlp(const DecoderSpec& spec, int layer, const Placement& placement, WeightLoader& loader)
    : placement_(placement),
      norm_{loader.add_vector(spec.layers[layer].mlp.norm), spec.norm_epsilon},
      gate_up_(loader.add_matrix(spec.layers[layer].mlp.gate_up, spec.compute_type)),
      down_(loader.add_matrix(spec.layers[layer].mlp.down, spec.compute_type)) {}

void Mlp::add_to(const Rows& residual, const Rows& gated) const {
  placement_.device().linear(residual, *gate_up_, gated, {.norm = &norm_});
  placement_.add_product(gated, *down_, residual);
}

void Mlp::list_matrices(int rows, std::vector<MatrixUse>& uses) const {
  uses.push_back({gate_up_.get(), rows});
  uses.push_back({down_.get(), rows});
}

}  // namespace tailrace
