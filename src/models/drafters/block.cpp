#include <algorithm>
#include <cmath>

#include "base/text.h"
#include "device/drafting.h"
#include "device/speculation.h"
#include "models/drafters/kinds.h"

namespace tailrace {
namespace {

/// DFlash's: a tap for each of its layers, evenly from the output of the target's second layer to its third from last.
std::vector<int> spread_taps(int count, int target_layers) {
  if (count == 1) return {target_layers / 2 + 1};
  std::vector<int> taps(count);
  for (int tap = 0; tap < count; ++tap) {
    // Ties go to the even layer, as in Python.
    taps[tap] = static_cast<int>(std::nearbyint(1 + 1.0 * tap * (target_layers - 4) / (count - 1))) + 1;
  }
  return taps;
}

bool is_causal_layer(const DrafterConfig& config, bool slides) {
  for (const char* key : {"is_causal", "causal"}) {
    if (config.has(key)) return config.flag(key);
  }
  return slides && !config.flag("sliding_window_non_causal");
}

bool samples_from_anchor(const DrafterConfig& config) {
  if (config.flag("dspark_bonus_anchor")) return false;
  // DSpark's own trainer always does, even for a DFlash. The speculators library did not until it had this field.
  return config.flag("sample_from_anchor", block_method(config) == "dspark" && !config.is_speculators());
}

ConvolutionSpec read_convolution(const DrafterReader& reader, const std::string& name) {
  const DrafterConfig& config = reader.config();
  const Extent& width = reader.settings().hidden_size;
  ConvolutionSpec spec;
  spec.taps = config.integer("conv_kernel_size", 1, kMaxDrafts + 1);
  spec.group_size = config.integer("conv_group_size", 1, width.size);
  if (width.size % spec.group_size != 0) {
    config.reject("conv_group_size", concat("should divide `hidden_size`, which is ", width.size));
  }
  spec.base_kernel =
      reader.tensors().take_floats(name + "base_kernel", {{2, "2"}, {spec.taps, "conv_kernel_size"}, width});
  const Extent outputs{2 * spec.taps * (width.size / spec.group_size),
                       "2 * conv_kernel_size * hidden_size / conv_group_size"};
  spec.projection = reader.parts().from_residual(name + "kernel_projection", outputs, false);
  return spec;
}

SelectorSpec read_candidate_selector(const DrafterReader& reader) {
  const Extent rank{reader.config().integer("selector_rank", 1, kMaxCount), "selector_rank"};
  return {
      .predecessors = reader.table("candidate_selector.predecessor_codebook", reader.settings().vocabulary, rank),
      .successors = reader.table("candidate_selector.successor_codebook", reader.head_size(), rank),
      .projection = reader.parts().from_residual("candidate_selector.hidden_projection", rank, false),
      .candidates = std::min(reader.config().integer("selector_top_k", 1, reader.head_size().size), kMaxCandidates)};
}

SelectorSpec read_markov_head(const DrafterReader& reader, const Extent& rank) {
  const std::string key = "markov_head_type";
  if (ascii_lower(reader.config().holder(key).text(key, "vanilla")) != "vanilla") {
    reader.config().reject(key, "Tailrace runs the \"vanilla\" Markov head only");
  }
  return {.predecessors = reader.table("markov_head.markov_w1", reader.settings().vocabulary, rank),
          .successors = reader.table("markov_head.markov_w2", reader.head_size(), rank),
          .projection = {}};
}

}  // namespace

std::string block_method(const DrafterConfig& config) {
  return config.is_named("dspark") || config.has("markov_rank") ? "dspark" : "dflash";
}

DrafterSpec read_block_drafter(const DrafterReader& reader) {
  const DrafterConfig& config = reader.config();
  const DecoderSettings& settings = reader.settings();
  if (!config.flag("use_aux_hidden_state", true)) {
    config.reject("use_aux_hidden_state", "Tailrace runs DFlash on the target's inner hidden states only");
  }
  const bool convolves = config.has("conv_kernel_size") || config.is_named("dflash2");
  const Extent markov_rank{config.holder("markov_rank").integer("markov_rank", 0, kMaxCount, 0), "markov_rank"};
  DrafterSpec spec = reader.begin(DrafterKind::block, markov_rank.size > 0 ? "DSpark"
                                                      : convolves          ? "DFlash 2"
                                                                           : "DFlash");

  spec.predicts_next = samples_from_anchor(config);
  const int idle_rows = spec.predicts_next ? 0 : 1;
  spec.drafts = config.integer("block_size", 1 + idle_rows, kMaxCount) - idle_rows;
  spec.mask_token = config.integer("mask_token_id", 0, kMaxWidth);
  if (spec.mask_token >= settings.vocabulary.size) {
    config.reject("mask_token_id", concat("the target's vocabulary has tokens 0 to ", settings.vocabulary.size - 1,
                                          ". Use a drafter that was trained for this model"));
  }

  spec.taps = reader.taps(config.is_speculators() ? reader.eagle3_taps()
                                                  : spread_taps(settings.layers.size, reader.target_layers()));
  spec.projection = reader.projection(reader.tapped_width(spec.taps.size()));
  spec.hidden_norm = reader.parts().norm("hidden_norm");
  for (int index = 0; index < settings.layers.size; ++index) {
    const std::string name = concat("layers.", index, ".");
    DraftLayerSpec& layer = spec.layers.emplace_back(reader.layer(name, index, settings.hidden_size, true));
    layer.input_norm = reader.parts().norm(name + "input_layernorm");
    layer.causal = is_causal_layer(config, layer.attention.window > 0);
    if (!convolves) continue;
    layer.attention_convolution = read_convolution(reader, name + "attention_conv.");
    layer.mlp_convolution = read_convolution(reader, name + "mlp_conv.");
  }
  spec.final_norm = reader.parts().norm("norm");

  if (markov_rank.size > 0) {
    spec.selector = read_markov_head(reader, markov_rank);
  } else if (config.has("selector_rank")) {
    spec.selector = read_candidate_selector(reader);
  }
  return spec;
}

}  // namespace tailrace
