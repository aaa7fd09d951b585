#include "layers/attention.h"

#include "layers/lora.h"

namespace tailrace {
namespace {

MatrixSource parted_by_heads(MatrixSource source, const DecoderShape& shape) {
  source.input_unit = shape.head_size;
  return source;
}

std::shared_ptr<const Vector> add_any(const StoredTensor& tensor, WeightLoader& loader) {
  return tensor.source ? loader.add_vector(tensor) : nullptr;
}

}  // namespace

Attention::Attention(const DecoderSpec& spec, int layer, const Placement& placement, WeightLoader& loader)
    : placement_(placement),
      layer_(layer),
      norm_{loader.add_vector(spec.layers[layer].attention.norm), spec.norm_epsilon},
      qkv_(loader.add_matrix(spec.layers[layer].attention.qkv, spec.compute_type)),
      output_(loader.add_matrix(parted_by_heads(spec.layers[layer].attention.output, spec.shape), spec.compute_type)),
      query_norm_(add_any(spec.layers[layer].attention.query_norm, loader)),
      key_norm_(add_any(spec.layers[layer].attention.key_norm, loader)),
      qkv_adapter_(spec.layers[layer].attention.qkv_adapter, spec.compute_type, placement, loader),
      output_adapter_(spec.layers[layer].attention.output_adapter, spec.compute_type, placement, loader) {}

void Attention::write_term(const Rows& residual, const AttentionStep& step, const AdapterStep& adapted) const {
  Device& device = placement_.device();
  if (adapted.lora.qkv != nullptr) {
    adapted.lora.qkv->linear(residual, norm_, *qkv_, step.qkv);
  } else {
    linear_with_addends(device, residual, *qkv_, step.qkv, adapted.span,
                        {.norm = &norm_, .addend = qkv_adapter_.term(residual, norm_, adapted, adapted.addend)});
  }
  Rope rope = step.rope;
  rope.norms = {query_norm_.get(), key_norm_.get(), norm_.epsilon};
  device.attend(step.qkv, step.batch, step.cache, layer_, rope, step.attended);
  if (adapted.lora.output != nullptr) {
    adapted.lora.output->begin_term(step.attended, *output_, residual);
  } else {
    placement_.begin_term(step.attended, *output_, residual);
    output_adapter_.add_to(step.attended, adapted, residual);
  }
}

void Attention::list_matrices(int rows, std::vector<MatrixUse>& uses) const {
  uses.push_back({qkv_.get(), rows});
  uses.push_back({output_.get(), rows});
  for (const Adapter* adapter : {&qkv_adapter_, &output_adapter_}) adapter->list_matrices(rows, uses);
}

}  // namespace tailrace
