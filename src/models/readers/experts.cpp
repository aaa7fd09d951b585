#include "models/readers/experts.h"

#include <algorithm>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "checkpoint/strided_source.h"

namespace tailrace {
namespace {

const StoredMatrix& stored_of(const MatrixSource& source) { return *source.slices.front().stored; }

bool is_faulty(const MatrixSource& source) {
  return std::ranges::any_of(source.slices, [](const MatrixSlice& slice) { return is_stand_in(slice.stored->weight); });
}

/// One kernel serves all of a layer's experts.
void check_alike(const std::vector<MatrixSource>& sources) {
  const StoredMatrix& first = stored_of(sources.front());
  for (const MatrixSource& source : sources) {
    const StoredMatrix& other = stored_of(source);
    if (is_faulty(source) || (other.format == first.format && other.group_size == first.group_size)) continue;
    throw tensor_error(other.weight, concat("differs in format or group size from `", first.weight.name,
                                            "`. A layer's experts run as one grouped GEMM, so quantise them alike"));
  }
}

void read_each(const DecoderReader& reader, const std::string& name, const ExpertsLayout& layout, ExpertsSpec& spec) {
  for (int expert = 0; expert < layout.count.size; ++expert) {
    const std::string own = concat(name, expert, ".");
    spec.gate_ups.push_back(gated(stacked({reader.from_residual(own + layout.gate, layout.intermediate_size, false),
                                           reader.from_residual(own + layout.up, layout.intermediate_size, false)})));
    spec.downs.push_back(reader.to_residual(own + layout.down, layout.intermediate_size, false));
    if (is_faulty(spec.gate_ups.back()) || is_faulty(spec.downs.back())) {
      // A wrong config would otherwise be reported for each of thousands.
      reader.source().tensors.ignore_containing(reader.source().prefix + name);
      break;
    }
  }
  check_alike(spec.gate_ups);
  check_alike(spec.downs);
}

/// transformers 5 holds all the experts in one tensor, and can be asked to save them so.
std::vector<MatrixSource> read_fused(const DecoderReader& reader, const std::string& name, const Extent& count,
                                     const Extent& outputs, const Extent& inputs, bool is_gated, bool is_transposed) {
  StoredTensor tensor = reader.source().tensors.take_floats(
      reader.source().prefix + name, {count, is_transposed ? inputs : outputs, is_transposed ? outputs : inputs});
  tensor.shape = {outputs.size, inputs.size};
  std::vector<MatrixSource> sources;
  for (int expert = 0; expert < count.size; ++expert, tensor.offset += tensor.bytes()) {
    const auto stored = std::make_shared<StoredMatrix>();
    stored->outputs = outputs.size;
    stored->inputs = inputs.size;
    stored->weight = tensor;
    if (is_transposed && !is_stand_in(tensor)) {
      stored->weight.source = std::make_shared<StridedSource>(tensor, Shape{1, outputs.size});
      stored->weight.offset = 0;
    }
    sources.push_back({.slices = {{stored, 0, outputs.size}}, .gated = is_gated});
  }
  return sources;
}

}  // namespace

ExpertsLayout read_expert_counts(const Config& config, const std::string& count_key, const std::string& size_key,
                                 const UsualExperts& usual) {
  // transformers takes either name in every family, and 5 writes the second.
  const std::string other_key = count_key == "num_experts" ? "num_local_experts" : "num_experts";
  ExpertsLayout layout;
  layout.count = read_extent(config, config.has(other_key) ? other_key : count_key, kMaxExperts, usual.count);
  if (config.integer(count_key, 1, kMaxExperts, layout.count.size) != layout.count.size) {
    config.reject(count_key,
                  concat("`", other_key, "` is ", layout.count.size, ". Make them equal, or set one to null"));
  }
  layout.chosen = read_extent(config, "num_experts_per_tok", std::min(layout.count.size, kMaxChosenExperts),
                              usual.chosen <= layout.count.size ? usual.chosen : 0)
                      .size;
  layout.intermediate_size = read_extent(config, size_key, kMaxWidth, usual.intermediate_size);
  return layout;
}

ExpertsSpec read_experts(const DecoderReader& reader, const std::string& name, const ExpertsLayout& layout) {
  ExpertsSpec spec;
  spec.routing = {layout.count.size, layout.chosen, layout.renormalized};
  spec.router = reader.from_residual(name + "gate", layout.count, false);
  if (reader.source().tensors.contains(concat(reader.source().prefix, name, "experts.gate_up_proj"))) {
    const Extent& hidden_size = reader.settings().hidden_size;
    const Extent both{2 * layout.intermediate_size.size, "2 * " + layout.intermediate_size.formula};
    // Qwen3-VL's releases put the inputs first. Either shape alone may be square.
    const auto has_shape = [&](const char* part, int rows, int columns) {
      return reader.source().tensors.has_shape(concat(reader.source().prefix, name, part),
                                               {layout.count.size, rows, columns});
    };
    const bool is_transposed = has_shape("experts.gate_up_proj", hidden_size.size, both.size) &&
                               has_shape("experts.down_proj", layout.intermediate_size.size, hidden_size.size);
    spec.gate_ups =
        read_fused(reader, name + "experts.gate_up_proj", layout.count, both, hidden_size, true, is_transposed);
    spec.downs = read_fused(reader, name + "experts.down_proj", layout.count, hidden_size, layout.intermediate_size,
                            false, is_transposed);
  } else {
    read_each(reader, name + "experts.", layout, spec);
  }
  if (layout.shared_width.size > 0) {
    spec.router = stacked({spec.router, reader.from_residual(name + "shared_expert_gate", {1, "1"}, false)});
    spec.shared = read_llama_mlp(reader, name + "shared_expert.", layout.shared_width, false);
  }
  return spec;
}

LlamaLayout with_qwen_experts(LlamaLayout layout, const Config& config, ExpertsLayout experts) {
  experts.renormalized = config.flag("norm_topk_prob", experts.renormalized);
  const int step = config.integer("decoder_sparse_step", 1, kMaxCount, 1);
  const std::vector<std::int64_t> listed =
      config.has("mlp_only_layers") ? config.sizes("mlp_only_layers") : std::vector<std::int64_t>();
  std::vector<bool> is_dense(layout.settings.layers.size);
  for (int layer = 0; layer < std::ssize(is_dense); ++layer) {
    is_dense[layer] = (layer + 1) % step != 0 || std::ranges::count(listed, layer) > 0;
  }
  layout.read_mlp = [is_dense, experts](const DecoderReader& reader, const std::string& name,
                                        int layer) -> SublayerBody {
    if (is_dense[layer]) return read_llama_mlp(reader, name + "mlp.", reader.settings().intermediate_size, false);
    return read_experts(reader, name + "mlp.", experts);
  };
  return layout;
}

}  // namespace tailrace
