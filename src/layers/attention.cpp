#include "layers/attention.h"

namespace tailrace {

Attention::Attention(const DecoderSpec& spec, int layer, const Placement& placement, WeightLoader& loader)
    : placement_(placement),
      layer_(layer),
      norm_{loader.add_vector(spec.layers[layer].attention.norm), spec.norm_epsilon},
      qkv_(loader.add_matrix(spec.layers[layer].attention.qkv, spec.compute_type)),
      output_(loader.add_matrix(spec.layers[layer].attention.output, spec.compute_type)) {}

void Attention::add_to(const Rows& residual, const AttentionStep& step) const {
  Device& device = placement_.device();
  device.linear(residual, *qkv_, step.qkv, {.norm = &norm_});
  device.attend(step.qkv, step.batch, step.cache, layer_, step.rope, step.attended);
  placement_.add_product(step.attended, *output_, residual);
}

void Attention::list_matrices(int rows, std::vector<MatrixUse>& uses) const {
  uses.push_back({qkv_.get(), rows});
  uses.push_back({output_.get(), rows});
}

}  // namespace tailrace
