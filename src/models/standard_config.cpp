#include "models/standard_config.h"

#include <algorithm>
#include <array>
#include <optional>

namespace tailrace {
namespace {

constexpr const char* kOldRope = "rope_scaling";
constexpr const char* kNewRope = "rope_parameters";

/// transformers 4 keeps RoPE's numbers at the top, and 5 beside the scaling.
std::array<Config, 3> rope_places(const Config& config) {
  return {config, config.object(kOldRope), config.object(kNewRope)};
}

double read_rope_base(const Config& config) {
  const std::string key = "rope_theta";
  const auto read = [&](const Config& place) { return place.number(key, 1, 1e18, 10000); };
  std::optional<Config> first;
  for (const Config& place : rope_places(config)) {
    if (!place.has(key)) continue;
    if (!first) first = place;
    if (read(place) != read(*first)) {
      place.reject(key,
                   concat("`", first->path_of(key), "` is ", read(*first), ". Make them equal, or set one to null"));
    }
  }
  return read(first.value_or(config));
}

RopeScaling read_scaling_type(const Config& scaling) {
  const std::string key = scaling.has("rope_type") ? "rope_type" : "type";
  if (!scaling.has(key) && !scaling.has("factor")) return RopeScaling::none;
  const std::string type = scaling.text(key);
  if (scaling.text("type", type) != type) {
    scaling.reject("type", concat("`rope_type` is \"", type, "\". Make them equal, or set one to null"));
  }
  if (type == "default") return RopeScaling::none;
  if (type == "linear") return RopeScaling::linear;
  if (type == "dynamic") return RopeScaling::dynamic;
  if (type == "llama3") return RopeScaling::llama3;
  scaling.reject(key, "Tailrace runs the RoPE scalings default, linear, dynamic and llama3");
}

RopeSettings read_rope(const Config& config, int head_size, const StandardDefaults& defaults) {
  for (const Config& place : rope_places(config)) {
    if (place.has("partial_rotary_factor") && place.number("partial_rotary_factor", 0, 1) != 1) {
      place.reject("partial_rotary_factor", "this family turns whole heads, so it should be 1");
    }
  }
  RopeSettings rope;
  rope.dimensions = head_size;
  rope.base = read_rope_base(config);
  rope.trained_length = config.integer("max_position_embeddings", 1, kMaxContext, defaults.max_positions);

  // As in transformers 5, the older field wins: it is the one that people add by hand.
  const Config scaling = config.object(config.object(kOldRope).keys().empty() ? kNewRope : kOldRope);
  if (scaling.has("full_attention")) scaling.reject("full_attention", "this family has one RoPE for all its layers");
  rope.scaling = read_scaling_type(scaling);
  if (rope.scaling != RopeScaling::none) rope.factor = scaling.number("factor", 1, kMaxRopeFactor);
  if (rope.scaling == RopeScaling::llama3) {
    rope.original_length = scaling.integer("original_max_position_embeddings", 1, kMaxContext, rope.trained_length);
    rope.slow_turns = scaling.number("low_freq_factor", 0, kMaxRopeFactor);
    rope.fast_turns = scaling.number("high_freq_factor", 0, kMaxRopeFactor);
    if (rope.fast_turns <= rope.slow_turns) {
      scaling.reject("high_freq_factor", concat("should exceed `low_freq_factor`, which is ", rope.slow_turns));
    }
  }
  return rope;
}

Extent read_head_size(const Config& config, const Extent& width, const Extent& heads) {
  if (config.has("head_dim")) return read_extent(config, "head_dim", kMaxCount);
  if (width.size % heads.size != 0 || width.size / heads.size > kMaxCount) {
    config.reject(heads.formula, concat("should divide `", width.formula, "`, which is ", width.size,
                                        ", into heads of at most ", kMaxCount));
  }
  return {width.size / heads.size, concat("(", width.formula, " / ", heads.formula, ")")};
}

void reject_sliding_window(const Config& config, const DecoderSettings& settings, const StandardDefaults& defaults) {
  const std::vector<std::string> types = config.texts("layer_types");
  const auto count = [&](const char* type) { return std::count(types.begin(), types.end(), type); };
  const auto sliding = count("sliding_attention");
  if (sliding + count("full_attention") != std::ssize(types)) {
    config.reject("layer_types", "this family's layers should all be \"full_attention\"");
  }
  if (!config.flag("use_sliding_window", defaults.use_sliding_window) || !config.has("sliding_window")) return;
  const bool slides =
      types.empty() ? config.integer("max_window_layers", 0, kMaxCount, 0) < settings.layers.size : sliding > 0;
  const int context = settings.rope.context_limit();
  if (slides && config.integer("sliding_window", 1, kMaxContext) < context) {
    config.reject("sliding_window",
                  concat("Tailrace attends to the whole context of ", context, " tokens. To keep within the window, ",
                         "set `max_position_embeddings` to its size in hf_overrides"));
  }
}

}  // namespace

DecoderSettings read_standard_settings(const Config& config, const StandardDefaults& defaults) {
  if (const std::string activation = config.text("hidden_act", "silu"); activation != "silu" && activation != "swish") {
    config.reject("hidden_act", "Tailrace runs this family with \"silu\" only");
  }
  DecoderSettings settings;
  settings.vocabulary = read_extent(config, "vocab_size", kMaxWidth);
  settings.width = read_extent(config, "hidden_size", kMaxWidth);
  settings.mlp_width = read_extent(config, "intermediate_size", kMaxWidth);
  settings.layers = read_extent(config, "num_hidden_layers", kMaxCount);
  settings.query_heads = read_extent(config, "num_attention_heads", kMaxCount);
  settings.kv_heads =
      config.has("num_key_value_heads") ? read_extent(config, "num_key_value_heads", kMaxCount) : settings.query_heads;
  settings.head_size = read_head_size(config, settings.width, settings.query_heads);
  settings.norm_epsilon = config.number("rms_norm_eps", 0, 1, 1e-6);
  settings.rope = read_rope(config, settings.head_size.size, defaults);
  settings.tied_embeddings = config.flag("tie_word_embeddings", false);
  reject_sliding_window(config, settings, defaults);
  return settings;
}

}  // namespace tailrace
