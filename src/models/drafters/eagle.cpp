#include "models/drafters/kinds.h"
#include "models/readers/extras.h"

namespace tailrace {
namespace {

void check_eagle_layer(const DrafterReader& reader) {
  const Config& layer = reader.config().layer();
  if (reader.settings().layers.size != 1) {
    layer.reject("num_hidden_layers", "Tailrace runs EAGLE drafters of one layer. Use such a drafter");
  }
  reject_other_attention(layer);
}

/// The token's embedding, then a hidden state.
Extent paired_width(const DrafterReader& reader) { return {2 * reader.settings().hidden_size.size, "2 * hidden_size"}; }

void read_tap_norms(const DrafterReader& reader, DrafterSpec& spec) {
  const DrafterConfig& config = reader.config();
  const bool norms_each = config.flag("fc_norm") || config.flag("use_aux_norm");
  spec.norms_all_taps = config.flag("norm_before_fc");
  if (spec.norms_all_taps) {
    if (norms_each) config.reject("norm_before_fc", "`fc_norm` is set too, and Tailrace runs one or the other");
    spec.tap_norms = {reader.parts().norm("input_norm", reader.tapped_width(spec.taps.size()))};
  }
  for (std::size_t tap = 0; norms_each && tap < spec.taps.size(); ++tap) {
    spec.tap_norms.push_back(reader.parts().norm(concat("fc_norm.", tap), reader.tapped_width(1)));
  }
}

}  // namespace

std::string eagle_layer_name(const TensorSet& tensors) {
  const bool is_midlayer =
      tensors.contains("midlayer.hidden_norm.weight") || has_linear(tensors, "midlayer.self_attn.q_proj");
  return is_midlayer ? "midlayer." : "layers.0.";
}

DrafterSpec read_eagle1(const DrafterReader& reader) {
  check_eagle_layer(reader);
  const DrafterConfig& config = reader.config();
  for (const char* key : {"layernorms", "add_para_norm"}) {
    if (config.flag(key)) config.reject(key, "Tailrace runs EAGLE-1 without HASS's extra norms");
  }
  const Extent& width = reader.settings().hidden_size;
  if (width.size != reader.tapped_width(1).size) {
    config.reject("target_hidden_size", "EAGLE-1 feeds its own state back, so it should equal `hidden_size`");
  }
  DrafterSpec spec = reader.begin(DrafterKind::eagle1, "EAGLE-1");
  spec.taps = {reader.target_layers()};
  spec.projection = reader.projection(paired_width(reader));
  spec.layers = {reader.layer(eagle_layer_name(reader.tensors()), 0, width, false)};
  return spec;
}

DrafterSpec read_eagle3(const DrafterReader& reader) {
  check_eagle_layer(reader);
  const DrafterConfig& config = reader.config();
  if (!config.flag("use_aux_hidden_state", true)) {
    config.reject("use_aux_hidden_state", "Tailrace runs EAGLE-3 on the target's inner hidden states only");
  }
  DrafterSpec spec = reader.begin(DrafterKind::eagle3, "EAGLE-3");
  spec.taps = reader.taps(reader.eagle3_taps());
  read_tap_norms(reader, spec);
  spec.projection = reader.projection(reader.tapped_width(spec.taps.size()));

  const std::string name = eagle_layer_name(reader.tensors());
  spec.hidden_norm = reader.parts().norm(name + "hidden_norm");
  spec.layers = {reader.layer(name, 0, paired_width(reader), false)};
  spec.layers.front().input_norm = reader.parts().norm(name + "input_layernorm");
  spec.final_norm = reader.parts().norm("norm");
  spec.norm_before_residual = config.flag("norm_before_residual");
  spec.norm_output = config.flag("norm_output");
  return spec;
}

}  // namespace tailrace
