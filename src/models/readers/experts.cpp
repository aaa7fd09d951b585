#include "models/readers/experts.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "base/half.h"
#include "checkpoint/converted_source.h"
#include "checkpoint/matrices.h"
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
                                           reader.from_residual(own + layout.up, layout.intermediate_size, false)}),
                                  layout.gating));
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

/// A matrix for each expert. `whole` is the first one's, and each of its tensors goes on with the next one's.
std::vector<MatrixSource> split_fused(StoredMatrix whole, int count, bool is_transposed) {
  std::vector<MatrixSource> sources;
  for (int expert = 0; expert < count; ++expert) {
    const auto stored = std::make_shared<StoredMatrix>(whole);
    if (is_transposed && !is_stand_in(whole.weight)) {
      stored->weight.source = std::make_shared<StridedSource>(whole.weight, Shape{1, whole.outputs});
      stored->weight.offset = 0;
    }
    sources.push_back({.slices = {{stored, 0, whole.outputs}}});
    whole.weight.offset += whole.weight.bytes();
    if (whole.scales.source) whole.scales.offset += whole.scales.bytes();
    if (whole.bias) whole.bias->offset += whole.bias->bytes();
  }
  return sources;
}

/// transformers 5 holds all the experts in one tensor, and can be asked to save them so.
StoredMatrix take_fused(const DecoderReader& reader, const std::string& name, const Extent& count,
                        const Extent& outputs, const Extent& inputs, bool is_transposed) {
  StoredMatrix first;
  first.outputs = outputs.size;
  first.inputs = inputs.size;
  first.weight = reader.source().tensors.take_floats(
      reader.source().prefix + name, {count, is_transposed ? inputs : outputs, is_transposed ? outputs : inputs});
  first.weight.shape = {outputs.size, inputs.size};
  return first;
}

Extent twice(const Extent& extent) { return {2 * extent.size, "2 * " + extent.formula}; }

void read_fused(const DecoderReader& reader, const std::string& name, const ExpertsLayout& layout, ExpertsSpec& spec) {
  const Extent& hidden_size = reader.settings().hidden_size;
  const Extent both = twice(layout.intermediate_size);
  // Qwen3-VL's releases put the inputs first. Either shape alone may be square.
  const auto has_shape = [&](const char* part, int rows, int columns) {
    return reader.source().tensors.has_shape(concat(reader.source().prefix, name, part),
                                             {layout.count.size, rows, columns});
  };
  const bool is_transposed = has_shape("gate_up_proj", hidden_size.size, both.size) &&
                             has_shape("down_proj", layout.intermediate_size.size, hidden_size.size);
  const auto read = [&](const char* part, const Extent& outputs, const Extent& inputs) {
    return split_fused(take_fused(reader, name + part, layout.count, outputs, inputs, is_transposed), layout.count.size,
                       is_transposed);
  };
  spec.gate_ups = read("gate_up_proj", both, hidden_size);
  for (MatrixSource& gate_up : spec.gate_ups) gate_up = gated(gate_up, layout.gating);
  spec.downs = read("down_proj", hidden_size, layout.intermediate_size);
}

std::vector<MatrixSource> read_biased(const DecoderReader& reader, const std::string& name, const Extent& count,
                                      const Extent& outputs, const Extent& inputs) {
  TensorSet& tensors = reader.source().tensors;
  const std::string whole_name = reader.source().prefix + name;
  StoredMatrix first = tensors.contains(whole_name + "_blocks")
                           ? take_mxfp4_experts(tensors, whole_name, count, outputs, inputs)
                           : take_fused(reader, name, count, outputs, inputs, true);
  first.bias = tensors.take_floats(whole_name + "_bias", {count, outputs});
  first.bias->shape = {outputs.size};
  return split_fused(first, count.size, first.format == WeightFormat::dense);
}

StoredTensor take_vector(const DecoderReader& reader, const std::string& name, const Extent& length) {
  return reader.source().tensors.take_floats(reader.source().prefix + name, {length});
}

StoredTensor scaled(const StoredTensor& tensor, float factor) {
  const auto times_factor = [factor](const std::byte* elements, DType type, std::size_t index) {
    return std::bit_cast<std::uint32_t>(factor * load_float(elements, type, index));
  };
  return converted(tensor, DType::f32, times_factor, concat("times ", factor));
}

void read_groups(const Config& config, const UsualRouter& usual, Routing& routing) {
  routing.groups = config.integer("n_group", 1, kMaxExpertGroups, usual.groups);
  if (routing.groups == 1) return;
  if (routing.experts > kMaxGroupedExperts) {
    config.reject("n_group", concat("Tailrace routes by groups among ", kMaxGroupedExperts, " experts at most"));
  }
  const int size = routing.experts / routing.groups;
  if (routing.experts % routing.groups != 0 || (routing.sigmoid && size < 2)) {
    config.reject("n_group", concat("should divide the ", routing.experts, " experts into equal groups",
                                    routing.sigmoid ? " of two or more" : ""));
  }
  routing.kept_groups = config.integer("topk_group", 1, routing.groups, std::min(usual.kept_groups, routing.groups));
  if (routing.kept_groups * size < routing.chosen) {
    config.reject("topk_group",
                  concat("that leaves ", routing.kept_groups * size, " experts, and a token takes ", routing.chosen));
  }
  if (routing.kept_groups == routing.groups) routing.groups = routing.kept_groups = 1;
}

LlamaLayout with_experts(LlamaLayout layout, const std::vector<bool>& is_dense, const ExpertsLayout& experts) {
  layout.read_mlp = [is_dense, experts](const DecoderReader& reader, const std::string& name,
                                        int layer) -> SublayerBody {
    if (layer >= std::ssize(is_dense) || !is_dense[layer]) return read_experts(reader, name + "mlp.", experts);
    return read_llama_mlp(reader, name + "mlp.", reader.settings().intermediate_size, false);
  };
  return layout;
}

}  // namespace

ExpertsLayout read_expert_counts(const Config& config, const std::string& count_key, const std::string& size_key,
                                 const UsualExperts& usual, const std::string& chosen_key) {
  // transformers takes either name in every family, and 5 writes the second.
  const std::string other_key = count_key == "num_experts" ? "num_local_experts" : "num_experts";
  ExpertsLayout layout;
  layout.count = read_extent(config, config.has(other_key) ? other_key : count_key, kMaxExperts, usual.count);
  if (config.integer(count_key, 1, kMaxExperts, layout.count.size) != layout.count.size) {
    config.reject(count_key,
                  concat("`", other_key, "` is ", layout.count.size, ". Make them equal, or set one to null"));
  }
  layout.routing.experts = layout.count.size;
  layout.routing.chosen = read_extent(config, chosen_key, std::min(layout.count.size, kMaxChosenExperts),
                                      usual.chosen <= layout.count.size ? usual.chosen : 0)
                              .size;
  layout.intermediate_size = read_extent(config, size_key, kMaxWidth, usual.intermediate_size);
  return layout;
}

ExpertsSpec read_experts(const DecoderReader& reader, const std::string& name, const ExpertsLayout& layout) {
  ExpertsSpec spec;
  spec.routing = layout.routing;
  spec.router = reader.from_residual(name + layout.router, layout.count, false);
  if (!layout.choice_biases.empty())
    spec.choice_biases = take_vector(reader, name + layout.choice_biases, layout.count);
  if (reader.source().tensors.contains(concat(reader.source().prefix, name, "experts.gate_up_proj"))) {
    read_fused(reader, name + "experts.", layout, spec);
  } else {
    read_each(reader, name + "experts.", layout, spec);
  }
  return with_shared_expert(std::move(spec), reader, name, layout);
}

ExpertsSpec with_shared_expert(ExpertsSpec spec, const DecoderReader& reader, const std::string& name,
                               const ExpertsLayout& layout) {
  if (layout.shared_width.size == 0) return spec;
  if (layout.routing.gates_shared) {
    spec.router = stacked({spec.router, reader.from_residual(name + "shared_expert_gate", {1, "1"}, false)});
  }
  spec.shared = read_llama_mlp(reader, name + (layout.routing.gates_shared ? "shared_expert." : "shared_experts."),
                               layout.shared_width, false, layout.gating);
  return spec;
}

ExpertsSpec read_gemma_experts(const DecoderReader& reader, const std::string& name, ExpertsLayout layout) {
  layout.routing.renormalized = true;
  layout.gating = Gating::gelu_tanh;
  layout.router = "router.proj";
  ExpertsSpec spec = read_experts(reader, name, layout);
  spec.expert_scales = take_vector(reader, name + "router.per_expert_scale", layout.count);
  const Extent& hidden_size = reader.settings().hidden_size;
  const StoredTensor scale = take_vector(reader, name + "router.scale", hidden_size);
  spec.router_norm = {.weight = scaled(scale, 1 / std::sqrt(static_cast<float>(hidden_size.size))),
                      .epsilon = static_cast<float>(reader.settings().norm_epsilon)};
  return spec;
}

SublayerReader mixtral_experts(ExpertsLayout experts) {
  experts.gate = "w1";
  experts.up = "w3";
  experts.down = "w2";
  return [experts](const DecoderReader& reader, const std::string& name, int /*layer*/) {
    // The second name is that of transformers 5's own modules.
    const DecoderSource& source = reader.source();
    const bool is_renamed = source.tensors.contains(concat(source.prefix, name, "mlp.gate.weight"));
    return read_experts(reader, name + (is_renamed ? "mlp." : "block_sparse_moe."), experts);
  };
}

ExpertsLayout read_gpt_oss_layout(const Config& config) {
  for (const auto& [key, usual] : {std::pair("swiglu_limit", 7.0), std::pair("swiglu_alpha", 1.702)}) {
    if (config.number(key, 0, 1e9, usual) != usual)
      config.reject(key, concat("Tailrace runs gpt-oss with ", usual, " only"));
  }
  ExpertsLayout layout = read_expert_counts(config, "num_local_experts", "intermediate_size", {128, 4, 2880});
  layout.routing.renormalized = true;
  return layout;
}

ExpertsSpec read_gpt_oss_experts(const DecoderReader& reader, const std::string& name, const ExpertsLayout& layout) {
  const Extent& hidden_size = reader.settings().hidden_size;
  ExpertsSpec spec;
  spec.routing = layout.routing;
  spec.router = reader.from_residual(name + "router", layout.count, true);
  spec.gate_ups =
      read_biased(reader, name + "experts.gate_up_proj", layout.count, twice(layout.intermediate_size), hidden_size);
  for (MatrixSource& gate_up : spec.gate_ups) gate_up.gating = Gating::clamped;
  spec.downs = read_biased(reader, name + "experts.down_proj", layout.count, hidden_size, layout.intermediate_size);
  return spec;
}

ExpertsLayout read_deepseek_experts(const Config& config, const UsualRouter& usual) {
  ExpertsLayout layout = read_expert_counts(config, "n_routed_experts", "moe_intermediate_size", usual.experts);
  Routing& routing = layout.routing;
  routing.sigmoid = usual.sigmoid;
  routing.gates_shared = false;
  routing.renormalized = config.is_on("norm_topk_prob", usual.renormalized);
  routing.scale = static_cast<float>(config.number("routed_scaling_factor", 0, 1e4, usual.scale));
  if (const std::string scoring = usual.sigmoid ? "sigmoid" : "softmax";
      config.text("scoring_func", scoring) != scoring) {
    config.reject("scoring_func", concat("Tailrace runs this family with \"", scoring, "\" only"));
  }
  const std::string method = config.text("topk_method", usual.sigmoid ? "noaux_tc" : "greedy");
  if (usual.sigmoid ? method != "noaux_tc" : method != "greedy" && method != "group_limited_greedy") {
    config.reject("topk_method",
                  concat("Tailrace runs this family with ",
                         usual.sigmoid ? R"("noaux_tc")" : R"("greedy" or "group_limited_greedy")", " only"));
  }
  if (method != "greedy") read_groups(config, usual, routing);
  if (usual.sigmoid) {
    layout.choice_biases = "gate.e_score_correction_bias";
  } else if (routing.renormalized) {
    config.reject("norm_topk_prob",
                  "the authors' code and transformers disagree on what that means, and no release sets it");
  }
  const int shared = config.integer("n_shared_experts", 0, kMaxWidth / layout.intermediate_size.size,
                                    config.is_null("n_shared_experts") ? 0 : usual.shared);
  layout.shared_width = {shared * layout.intermediate_size.size, "n_shared_experts * moe_intermediate_size"};
  return layout;
}

LlamaLayout with_deepseek_experts(LlamaLayout layout, const Config& config, const ExpertsLayout& experts,
                                  int usual_dense_layers) {
  if (config.integer("moe_layer_freq", 1, kMaxCount, 1) != 1) {
    config.reject("moe_layer_freq", "Tailrace runs this family with 1 only");
  }
  std::vector<bool> is_dense(config.integer("first_k_dense_replace", 0, kMaxCount, usual_dense_layers), true);
  is_dense.resize(layout.settings.layers.size);
  if (config.has("mlp_layer_types")) {
    const std::vector<std::string> types = config.texts("mlp_layer_types");
    if (types.size() != is_dense.size() ||
        !std::ranges::all_of(types, [](const std::string& type) { return type == "dense" || type == "sparse"; })) {
      config.reject("mlp_layer_types", R"(should say "dense" or "sparse" for each layer)");
    }
    for (std::size_t layer = 0; layer < types.size(); ++layer) is_dense[layer] = types[layer] == "dense";
  }
  return with_experts(std::move(layout), is_dense, experts);
}

LlamaLayout with_qwen_experts(LlamaLayout layout, const Config& config, ExpertsLayout experts) {
  experts.routing.renormalized = config.flag("norm_topk_prob", experts.routing.renormalized);
  const int step = config.integer("decoder_sparse_step", 1, kMaxCount, 1);
  const std::vector<std::int64_t> listed =
      config.has("mlp_only_layers") ? config.sizes("mlp_only_layers") : std::vector<std::int64_t>();
  std::vector<bool> is_dense(layout.settings.layers.size);
  for (int layer = 0; layer < std::ssize(is_dense); ++layer) {
    is_dense[layer] = (layer + 1) % step != 0 || std::ranges::count(listed, layer) > 0;
  }
  return with_experts(std::move(layout), is_dense, experts);
}

}  // namespace tailrace
