#include "layers/mlp.h"

#include "layers/lora.h"

namespace tailrace {

Mlp::Mlp(const DecoderSpec& spec, int layer, const Placement& placement, WeightLoader& loader)
    : placement_(placement),
      norm_{loader.add_vector(spec.layers[layer].mlp.norm), spec.norm_epsilon},
      gate_up_(loader.add_matrix(spec.layers[layer].mlp.gate_up, spec.compute_type)),
      down_(loader.add_matrix(spec.layers[layer].mlp.down, spec.compute_type)),
      gate_adapter_(spec.layers[layer].mlp.gate_adapter, spec.compute_type, placement, loader),
      up_adapter_(spec.layers[layer].mlp.up_adapter, spec.compute_type, placement, loader),
      down_adapter_(spec.layers[layer].mlp.down_adapter, spec.compute_type, placement, loader) {}

void Mlp::write_term(const Rows& residual, const Rows& gated, const AdapterStep& adapted) const {
  if (adapted.lora.gate_up != nullptr) {
    adapted.lora.gate_up->linear(residual, norm_, *gate_up_, gated);
  } else {
    linear_with_addends(placement_.device(), residual, *gate_up_, gated, adapted.span,
                        {.norm = &norm_,
                         .addend = gate_adapter_.term(residual, norm_, adapted, adapted.addend),
                         .up_addend = up_adapter_.term(residual, norm_, adapted, adapted.up_addend)});
  }
  if (adapted.lora.down != nullptr) {
    adapted.lora.down->begin_term(gated, *down_, residual);
  } else {
    placement_.begin_term(gated, *down_, residual);
    down_adapter_.add_to(gated, adapted, residual);
  }
}

void Mlp::list_matrices(int rows, std::vector<MatrixUse>& uses) const {
  uses.push_back({gate_up_.get(), rows});
  uses.push_back({down_.get(), rows});
  for (const Adapter* adapter : {&gate_adapter_, &up_adapter_, &down_adapter_}) adapter->list_matrices(rows, uses);
}

}  // namespace tailrace
