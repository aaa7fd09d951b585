#include "models/readers/hybrid.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "layers/sharding.h"
#include "models/readers/mtp.h"

namespace tailrace {
namespace {

/// For each layer, whether it attends.
std::vector<bool> find_attending_layers(const Config& config, int layers) {
  const std::vector<std::string> types = config.texts("layer_types");
  const std::string key = types.empty() ? "full_attention_interval" : "layer_types";
  const int interval = types.empty() ? config.integer(key, 1, kMaxCount, 4) : 0;
  if (!types.empty() && std::ssize(types) < layers) {
    config.reject(key, concat("should have an entry for each of the ", layers, " layers"));
  }
  std::vector<bool> attends(layers);
  for (int layer = 0; layer < layers; ++layer) {
    attends[layer] = types.empty() ? (layer + 1) % interval == 0 : types[layer] == "full_attention";
    if (types.empty() || attends[layer] || types[layer] == "linear_attention") continue;
    config.reject(key, R"(Tailrace runs this family with "linear_attention" and "full_attention")");
  }
  if (std::ranges::count(attends, true) == 0) {
    config.reject(key, concat("Tailrace needs at least one of the ", layers, " layers to have full attention"));
  }
  return attends;
}

DeltaNetShape read_delta_net_shape(const Config& config) {
  if (config.integer("linear_conv_kernel_dim", 1, kMaxCount, kFilterTaps) != kFilterTaps) {
    config.reject("linear_conv_kernel_dim", concat("Tailrace runs filters of ", kFilterTaps, " taps only"));
  }
  // Despite its name, this is the delta net's gate.
  if (const std::string gate = config.text("output_gate_type", "swish"); gate != "swish" && gate != "silu") {
    config.reject("output_gate_type", "Tailrace runs the delta net's gate with \"swish\" only");
  }
  const auto head_size = [&](const char* key) {
    const int size = config.integer(key, 1, kMaxCount, 128);
    if (size % 8 != 0) config.reject(key, "should be a multiple of 8");
    return size;
  };
  const int key_heads = config.integer("linear_num_key_heads", 1, kMaxCount, 16);
  const int value_heads = config.integer("linear_num_value_heads", 1, kMaxCount, 32);
  if (value_heads % key_heads != 0) {
    config.reject("linear_num_key_heads", concat("should divide `linear_num_value_heads`, which is ", value_heads));
  }
  return {key_heads, value_heads / key_heads, head_size("linear_key_head_dim"), head_size("linear_value_head_dim")};
}

/// `source` has `groups` groups, each with parts of these widths. The result has all the first parts, then all the
/// second, and so on.
std::vector<MatrixSource> ungrouped(const MatrixSource& source, int groups, const std::vector<int>& widths) {
  const int stride = source.stacked_outputs() / groups;
  std::vector<MatrixSource> parts;
  int first = 0;
  for (const int width : widths) {
    std::vector<Share> runs(groups);
    for (int group = 0; group < groups; ++group) runs[group] = {group * stride + first, width};
    parts.push_back(take_outputs(source, runs));
    first += width;
  }
  return parts;
}

AttentionSpec read_gated_attention(const DecoderReader& reader, const std::string& name, bool biased) {
  const DecoderSettings& settings = reader.settings();
  const Extent width = settings.query_width();
  const int head_dim = settings.head_dim.size;
  const std::vector<MatrixSource> halves =
      ungrouped(reader.from_residual(name + "q_proj", {2 * width.size, "2 * " + width.formula}, biased),
                settings.query_heads.size, {head_dim, head_dim});
  const MatrixSource qkv = stacked({halves[0], reader.from_residual(name + "k_proj", settings.kv_width(), biased),
                                    reader.from_residual(name + "v_proj", settings.kv_width(), biased), halves[1]});
  AttentionSpec attention = reader.attention(0, qkv, reader.to_residual(name + "o_proj", width, biased));
  attention.query_norm = reader.norm(name + "q_norm", settings.head_dim);
  attention.key_norm = reader.norm(name + "k_norm", settings.head_dim);
  attention.has_gate = true;
  return attention;
}

DeltaNetSpec read_delta_net(const DecoderReader& reader, const std::string& name, const DeltaNetShape& heads,
                            bool is_grouped) {
  const Extent value_heads{heads.value_heads(), "linear_num_value_heads"};
  const Extent values{heads.output_width(), "linear_num_value_heads * linear_value_head_dim"};
  const Extent channels{heads.channels(), "2 * linear_num_key_heads * linear_key_head_dim + " + values.formula};
  const auto project = [&](const char* part, const Extent& outputs) {
    return reader.from_residual(concat(name, "in_proj_", part), outputs, false);
  };
  const auto floats = [&](const char* part, const std::vector<Extent>& shape) {
    return reader.source().tensors.take_floats(concat(reader.source().prefix, name, part), shape);
  };
  DeltaNetSpec spec;
  spec.heads = heads;
  spec.gates_by_key_head = is_grouped;
  if (is_grouped) {
    const int own_values = heads.group * heads.value_dim;
    const std::vector<MatrixSource> parts =
        ungrouped(project("qkvz", {channels.size + values.size, concat(channels.formula, " * 2")}), heads.key_heads,
                  {heads.key_dim, heads.key_dim, own_values, own_values});
    spec.qkvz = stacked({parts[0], parts[1], parts[2], parts[3]});
    spec.gates = project("ba", {2 * value_heads.size, "2 * " + value_heads.formula});
  } else {
    spec.qkvz = stacked({project("qkv", channels), project("z", values)});
    spec.gates = stacked({project("b", value_heads), project("a", value_heads)});
  }
  spec.output = reader.to_residual(name + "out_proj", values, false);
  spec.filter = floats("conv1d.weight", {channels, {1, "1"}, {kFilterTaps, "linear_conv_kernel_dim"}});
  spec.a_log = floats("A_log", {value_heads});
  spec.dt_bias = floats("dt_bias", {value_heads});
  // The one norm that scales by its weight as it is.
  spec.norm = {.weight = floats("norm.weight", {{heads.value_dim, "linear_value_head_dim"}}),
               .epsilon = static_cast<float>(reader.settings().norm_epsilon)};
  return spec;
}

/// Intern-S2-Preview has a second head beside this one, for scientific text.
std::string mtp_name(const TensorSet& tensors) { return tensors.has_module("mtp.normal") ? "mtp.normal." : "mtp."; }

DrafterSpec read_mtp(const DecoderSource& source, const LlamaLayout& layout, const DecoderSpec& target) {
  if (source.config.integer("mtp_num_hidden_layers", 0, kMaxCount, 1) > 1) {
    source.config.reject("mtp_num_hidden_layers", "Tailrace runs MTP heads of one layer");
  }
  if (source.config.flag("mtp_use_dedicated_embeddings", false)) {
    source.config.reject("mtp_use_dedicated_embeddings", "Tailrace runs MTP heads on the model's own embeddings");
  }
  const DecoderReader reader(source, layout.settings);
  const std::string name = mtp_name(source.tensors) + "layers.0.";
  const std::string outer = source.tensors.has_module(name + "fc") ? name : mtp_name(source.tensors);
  return mtp_head(
      reader, target, {outer + "pre_fc_norm_embedding", outer + "pre_fc_norm_hidden", outer + "fc", outer + "norm"},
      {{reader.norm(name + "input_layernorm"), read_gated_attention(reader, name + "self_attn.", layout.biases.qkv)},
       {reader.norm(name + "post_attention_layernorm"),
        layout.read_mlp(reader, name, layout.settings.layers.size - 1)}});
}

}  // namespace

DecoderSettings read_hybrid_settings(const Config& config, const UsualSizes& sizes) {
  if (!config.flag("attn_output_gate", true)) {
    config.reject("attn_output_gate", "Tailrace runs this family's attention with its gate only");
  }
  DecoderSettings settings = read_standard_settings(
      config,
      {.sizes = sizes, .max_positions = 32768, .head_dim = 256, .rotary_share = 0.25, .has_own_layer_types = true});
  settings.norms_add_one = true;
  return settings;
}

ModelParts read_hybrid(const DecoderSource& source, LlamaLayout layout, bool is_grouped) {
  const std::vector<bool> attends = find_attending_layers(source.config, layout.settings.layers.size);
  const DeltaNetShape heads = read_delta_net_shape(source.config);
  layout.biases.qkv = source.config.flag("attention_bias", false);
  if (!layout.read_mlp) {
    layout.read_mlp = [](const DecoderReader& reader, const std::string& name, int /*layer*/) -> SublayerBody {
      return read_llama_mlp(reader, name + "mlp.", reader.settings().intermediate_size, false);
    };
  }
  layout.read_mixer = [=, biased = layout.biases.qkv](const DecoderReader& reader, const std::string& name,
                                                      int layer) -> SublayerBody {
    if (attends[layer]) return read_gated_attention(reader, name + "self_attn.", biased);
    return read_delta_net(reader, name + "linear_attn.", heads, is_grouped);
  };
  ModelParts parts{.decoder = read_llama_layout(source, layout)};
  if (!source.tensors.has_module("mtp")) return parts;
  source.tensors.ignore_module("mtp");
  parts.read_mtp = [source, layout](const DecoderSpec& target) { return read_mtp(source, layout, target); };
  return parts;
}

}  // namespace tailrace
