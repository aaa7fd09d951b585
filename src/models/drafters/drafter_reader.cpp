#include "models/drafters/drafter_reader.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/text.h"
#include "models/readers/standard_config.h"
#include "models/text/llama.h"

namespace tailrace {
namespace {

constexpr std::string_view kUseItsOwnDrafter = "Use a drafter that was trained for this model";
/// Low enough that the taps' width cannot overflow.
constexpr std::size_t kMostTaps = 64;

/// Drafters slide in the layers that `layer_types` lists, whatever `use_sliding_window` says.
std::vector<int> read_drafter_windows(const DrafterConfig& config, int layers) {
  const std::string sliding = "sliding_attention";
  std::vector<std::string> types = config.layer().texts("layer_types");
  types.resize(layers);
  if (config.flag("use_swa") && std::ranges::count(types, sliding) == 0) types.assign(layers, sliding);
  const std::string key = config.has("swa_window_size") ? "swa_window_size" : "sliding_window";
  std::vector<int> windows(layers);
  std::ranges::transform(types, windows.begin(), [&](const std::string& type) {
    return type == sliding ? config.integer(key, 1, kMaxContext) : 0;
  });
  return windows;
}

DecoderSettings read_drafter_settings(const DrafterConfig& config) {
  config.reject_other_arithmetic();
  const bool is_qwen3 = config.layer().text("model_type", "") == "qwen3";
  DecoderSettings settings = read_standard_settings(config.layer(), {.max_positions = is_qwen3 ? 32768 : 2048,
                                                                     .head_dim = is_qwen3 ? 128 : 0,
                                                                     .window_rule = WindowRule::listed_layers,
                                                                     .use_sliding_window = false});
  settings.windows = read_drafter_windows(config, settings.layers.size);
  if (!config.flag("is_neox_style", true)) settings.rope.pairing = RopePairing::interleaved;
  return settings;
}

/// A field that may list the taps.
struct TapField {
  Config holder;
  std::string key;
  /// It names the layers whose outputs are read, and not those whose inputs are.
  bool names_outputs = false;
};

}  // namespace

bool has_linear(const TensorSet& tensors, const std::string& name) {
  return std::ranges::any_of(std::array{".weight", ".qweight", ".weight_packed"},
                             [&](const char* part) { return tensors.contains(name + part); });
}

DrafterReader::DrafterReader(const DrafterConfig& config, TensorSet& tensors, const DecoderSpec& target)
    : config_(config),
      target_(target),
      source_{config.layer(), tensors, ""},
      parts_(source_, read_drafter_settings(config)) {
  check_target();
}

void DrafterReader::check_target() const {
  const auto require = [&](const Config& holder, const std::string& key, int size, const char* what) {
    if (holder.integer(key, 1, kMaxWidth) == size) return;
    holder.reject(key, concat("the target's ", what, " is ", size, ". ", kUseItsOwnDrafter));
  };
  const std::string width = "target_hidden_size";
  const std::string depth = "num_target_layers";
  if (config_.has(width)) require(config_.holder(width), width, target_.shape.hidden_size, "hidden size");
  // A drafter of another width can borrow nothing from its target.
  if (!config_.has(width) || !has_linear(tensors(), "embed_tokens") || !has_linear(tensors(), "lm_head")) {
    require(config_.layer(), "hidden_size", target_.shape.hidden_size, "hidden size");
  }
  require(config_.layer(), "vocab_size", target_.shape.vocabulary, "vocabulary");
  if (config_.has(depth)) require(config_.holder(depth), depth, target_layers(), "count of layers");
}

Extent DrafterReader::tapped_width(std::size_t taps) const {
  return {static_cast<int>(taps) * target_.shape.hidden_size, concat(taps, " * the target's hidden size")};
}

Extent DrafterReader::head_size() const {
  const std::string key = "draft_vocab_size";
  return config_.has(key) ? Extent{config_.integer(key, 1, target_.shape.vocabulary), key} : settings().vocabulary;
}

DrafterSpec DrafterReader::begin(DrafterKind kind, std::string name) const {
  DrafterSpec spec;
  spec.kind = kind;
  spec.name = std::move(name);
  spec.hidden_size = settings().hidden_size.size;
  spec.rope = settings().rope;
  if (has_linear(tensors(), "embed_tokens")) {
    spec.embeddings = table("embed_tokens", settings().vocabulary, settings().hidden_size);
  }
  read_head(spec);
  return spec;
}

void DrafterReader::read_head(DrafterSpec& spec) const {
  const Extent outputs = head_size();
  const int vocabulary = target_.shape.vocabulary;
  if (outputs.size < vocabulary || has_linear(tensors(), "lm_head")) {
    spec.head = parts_.from_residual("lm_head", outputs, false);
  } else {
    spec.head = target_.head.slices.empty() ? target_.embeddings : target_.head;
    spec.head.shortlisted = false;
  }
  if (outputs.size == vocabulary && !tensors().contains("d2t")) return;
  passes(tensors().problems(), [&] {
    const std::vector<std::int64_t> offsets = tensors().read_integers("d2t", outputs);
    if (outputs.size == vocabulary && std::ranges::count(offsets, 0) == vocabulary) return;
    for (int output = 0; output < outputs.size; ++output) {
      const std::int64_t offset = offsets[output];
      if (offset < -output || offset >= vocabulary - output) {
        throw CheckpointError(concat(config_.top().origin(), ": the drafter's `d2t` adds ", offset, " to output ",
                                     output, " of its head, but the target's vocabulary has tokens 0 to ",
                                     vocabulary - 1, ". ", kUseItsOwnDrafter, "."));
      }
      spec.head_tokens.push_back(static_cast<std::int32_t>(output + offset));
    }
  });
}

std::vector<int> DrafterReader::taps(std::vector<int> usual) const {
  const std::string aux = "eagle_aux_hidden_state_layer_ids";
  // The same name is vLLM's at the top, and SGLang's inside `eagle_config`, where it counts differently.
  const std::array<TapField, 4> fields{{{config_.top(), aux, false},
                                        {config_.top(), "aux_hidden_state_layer_ids", false},
                                        {config_.holder("target_layer_ids"), "target_layer_ids", true},
                                        {config_.top().object("eagle_config"), aux, true}}};
  const int layers = target_layers();
  for (const auto& [holder, key, names_outputs] : fields) {
    if (holder.is_off(key)) continue;
    const std::vector<std::int64_t> listed = holder.sizes(key);
    if (listed.size() > kMostTaps) holder.reject(key, concat("should list at most ", kMostTaps, " layers"));
    const int shift = names_outputs ? 1 : 0;
    if (std::ranges::max(listed) > layers - shift) {
      holder.reject(key, concat("the target has ", layers, " layers, so each should be from 0 to ", layers - shift,
                                ". ", kUseItsOwnDrafter));
    }
    std::vector<int> found(listed.size());
    std::ranges::transform(listed, found.begin(),
                           [shift](std::int64_t index) { return static_cast<int>(index + shift); });
    return found;
  }
  if (usual.size() > kMostTaps || std::ranges::min(usual) < 0 || std::ranges::max(usual) > layers) {
    throw CheckpointError(concat(config_.top().origin(), " lists no layers to read, and the usual ones do not fit the ",
                                 "target, which has ", layers, " layers. ", kUseItsOwnDrafter, "."));
  }
  return usual;
}

MatrixSource DrafterReader::projection(const Extent& inputs) const {
  return parts_.to_residual("fc", inputs, tensors().contains("fc.bias"));
}

DraftLayerSpec DrafterReader::layer(const std::string& name, int index, const Extent& inputs,
                                    bool needs_head_norms) const {
  // Trainers have several fields for Qwen2's biases, so a stored one counts too.
  const auto is_biased = [&](const char* key, const char* linear) {
    return config_.layer().flag(key, false) || tensors().contains(concat(name, linear, ".bias"));
  };
  const std::string stem = name + "self_attn.";
  const bool biased = is_biased("attention_bias", "self_attn.q_proj");
  const Extent queries = settings().query_width();
  const Extent keys = settings().kv_width();
  const MatrixSource qkv = stacked({parts_.matrix(stem + "q_proj", queries, inputs, biased),
                                    parts_.matrix(stem + "k_proj", keys, inputs, biased),
                                    parts_.matrix(stem + "v_proj", keys, inputs, biased)});
  DraftLayerSpec spec;
  spec.attention = parts_.attention(
      index, qkv, parts_.to_residual(stem + "o_proj", queries, tensors().contains(stem + "o_proj.bias")));
  if (needs_head_norms || tensors().contains(stem + "q_norm.weight")) {
    spec.attention.query_norm = parts_.norm(stem + "q_norm", settings().head_dim);
    spec.attention.key_norm = parts_.norm(stem + "k_norm", settings().head_dim);
  }
  spec.mlp_norm = parts_.norm(name + "post_attention_layernorm");
  spec.mlp = read_llama_mlp(parts_, name + "mlp.", settings().intermediate_size, is_biased("mlp_bias", "mlp.up_proj"));
  return spec;
}

MatrixSource DrafterReader::table(const std::string& name, const Extent& tokens, const Extent& width) const {
  auto matrix = std::make_shared<StoredMatrix>();
  matrix->outputs = tokens.size;
  matrix->inputs = width.size;
  matrix->weight = tensors().take_floats(tensors().contains(name) ? name : name + ".weight", {tokens, width});
  return {{{std::move(matrix), 0, tokens.size}}};
}

}  // namespace tailrace
