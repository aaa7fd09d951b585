#include "quantize/unfusing.h"

#include <string_view>

#include "base/memory_source.h"
#include "checkpoint/strided_source.h"
#include "quantize/layer_tensors.h"

namespace tailrace {
namespace {

constexpr std::string_view kFusedEnding = "mlp.experts.gate_up_proj";

struct ExpertNames {
  const char* block = "mlp.";
  const char* gate = "gate_proj";
  const char* up = "up_proj";
  const char* down = "down_proj";
};

/// Part `index` of `count` equal runs of a dense matrix's outputs, as a linear of its own.
MatrixSlice cut_out(const MatrixSlice& whole, int index, int count, const std::string& module, NamedTensors& tensors) {
  const auto part = std::make_shared<StoredMatrix>(*whole.stored);
  StoredTensor& weight = part->weight;
  tensors.erase(weight.name);
  part->outputs /= count;
  weight.name = module + ".weight";
  weight.shape = {part->outputs, part->inputs};
  weight.offset += index * weight.bytes();
  tensors[weight.name] = weight;
  return {part, 0, part->outputs};
}

void unfuse_layer(ExpertsSpec& spec, const ExpertNames& names, NamedTensors& tensors) {
  const std::string fused = spec.gate_ups.front().slices.front().stored->weight.name;
  if (fused.ends_with(".weight")) return;
  // Factors move through a gated MLP only if its result is proportional to the up projection.
  if (!fused.ends_with(kFusedEnding) || spec.gate_ups.front().gating == Gating::clamped) {
    throw tensor_error(
        spec.gate_ups.front().slices.front().stored->weight,
        "holds experts of a kind that the quantiser does not take. Use the model's own quantised release");
  }
  const std::string block = fused.substr(0, fused.size() - kFusedEnding.size()) + names.block;
  spec.router.slices.front() = cut_out(spec.router.slices.front(), 0, 1, block + "gate", tensors);
  for (int expert = 0; expert < spec.routing.experts; ++expert) {
    const std::string own = concat(block, "experts.", expert, ".");
    const MatrixSlice both = spec.gate_ups[expert].slices.front();
    spec.gate_ups[expert].slices = {cut_out(both, 0, 2, own + names.gate, tensors),
                                    cut_out(both, 1, 2, own + names.up, tensors)};
    MatrixSlice& down = spec.downs[expert].slices.front();
    down = cut_out(down, 0, 1, own + names.down, tensors);
  }
}

}  // namespace

void unfuse_experts(Model& model, NamedTensors& tensors) {
  const auto names = model.family == "mixtral" ? ExpertNames{"block_sparse_moe.", "w1", "w3", "w2"} : ExpertNames{};
  for (LayerSpec& layer : model.decoder.layers) {
    for (SublayerSpec& sublayer : layer) {
      if (auto* experts = std::get_if<ExpertsSpec>(&sublayer.body)) unfuse_layer(*experts, names, tensors);
    }
  }
}

SublayerSpec in_row_order(SublayerSpec sublayer) {
  replace_linears(sublayer, [](const std::shared_ptr<const StoredMatrix>& stored) {
    const StoredTensor& weight = stored->weight;
    if (dynamic_cast<const StridedSource*>(weight.source.get()) == nullptr) return stored;
    auto copy = std::make_shared<StoredMatrix>(*stored);
    copy->weight.source = std::make_shared<MemorySource>(bytes_of(weight), weight.source->name());
    copy->weight.offset = 0;
    return std::shared_ptr<const StoredMatrix>(copy);
  });
  return sublayer;
}

}  // namespace tailrace
