#include "models/readers/standard_config.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>

namespace tailrace {
namespace {

constexpr const char* kOldRope = "rope_scaling";
constexpr const char* kNewRope = "rope_parameters";

/// transformers 4 keeps RoPE's numbers at the top, and 5 beside the scaling.
std::array<Config, 3> rope_places(const Config& config) {
  return {config, config.object(kOldRope), config.object(kNewRope)};
}

double read_rope_number(const Config& config, const std::string& key, double least, double most, double usual) {
  const auto read = [&](const Config& place) { return place.number(key, least, most, usual); };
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
  // M-RoPE rotates text as the default does.
  const auto plain = [](const std::string& name) { return name == "mrope" ? "default" : name; };
  const std::string type = plain(scaling.text(key));
  if (plain(scaling.text("type", type)) != type) {
    scaling.reject("type", concat("`rope_type` is \"", type, "\". Make them equal, or set one to null"));
  }
  if (type == "default") return RopeScaling::none;
  if (type == "linear") return RopeScaling::linear;
  if (type == "dynamic") return RopeScaling::dynamic;
  if (type == "llama3") return RopeScaling::llama3;
  if (type == "yarn") return RopeScaling::yarn;
  scaling.reject(key, "Tailrace runs the RoPE scalings default, linear, dynamic, llama3 and yarn");
}

void read_llama3(const Config& scaling, RopeSettings& rope) {
  rope.slow_rotations = scaling.number("low_freq_factor", 0, kMaxRopeFactor);
  rope.fast_rotations = scaling.number("high_freq_factor", 0, kMaxRopeFactor);
  if (rope.fast_rotations <= rope.slow_rotations) {
    scaling.reject("high_freq_factor", concat("should exceed `low_freq_factor`, which is ", rope.slow_rotations));
  }
}

void read_yarn(const Config& scaling, RopeSettings& rope) {
  constexpr double kMaxAmplitude = 100;
  // transformers takes null and 0 alike for unset.
  const auto unless_zero = [&](const char* key, double most, double usual) {
    const double value = scaling.has(key) ? scaling.number(key, 0, most) : 0;
    return value > 0 ? value : usual;
  };
  if (rope.base <= 1) scaling.reject("rope_theta", "YaRN needs one above 1");
  rope.slow_rotations = unless_zero("beta_slow", kMaxRopeFactor, 1);
  rope.fast_rotations = unless_zero("beta_fast", kMaxRopeFactor, 32);
  if (rope.fast_rotations < rope.slow_rotations) {
    scaling.reject("beta_fast", concat("should be at least `beta_slow`, which is ", rope.slow_rotations));
  }
  rope.whole_pairs = scaling.is_on("truncate", true);
  // The YaRN authors' own fields, which other engines apply and transformers ignores.
  for (const char* key : {"attn_factor", "extrapolation_factor"}) {
    if (unless_zero(key, kMaxRopeFactor, 1) != 1) scaling.reject(key, "Tailrace runs YaRN with 1 only");
  }

  const auto growth = [&](double rate) { return 1 + 0.1 * rate * std::log(rope.factor); };
  const double above = unless_zero("mscale", kMaxAmplitude, 0);
  const double below = unless_zero("mscale_all_dim", kMaxAmplitude, 0);
  const double usual = above > 0 && below > 0 ? growth(above) / growth(below) : growth(1);
  rope.amplitude = static_cast<float>(
      scaling.has("attention_factor") ? scaling.number("attention_factor", 0, kMaxAmplitude) : usual);
}

int read_rotated_dimensions(const Config& config, int head_dim, const StandardDefaults& defaults) {
  const bool is_whole = defaults.rotary_share == 1 && !defaults.takes_any_rotary_share;
  const std::string key = "partial_rotary_factor";
  for (const Config& place : rope_places(config)) {
    if (!place.has(key)) continue;
    const double share = place.number(key, 0, 1);
    if (is_whole && share != 1) place.reject(key, "this family rotates whole heads, so it should be 1");
    if (const int count = static_cast<int>(head_dim * share); share < 1 && (count == 0 || count % 2 != 0)) {
      place.reject(key, concat("should select whole pairs of a head's ", head_dim, " dimensions"));
    }
  }
  return static_cast<int>(head_dim * (is_whole ? 1 : read_rope_number(config, key, 0, 1, defaults.rotary_share)));
}

RopeSettings read_rope(const Config& config, int head_dim, const StandardDefaults& defaults) {
  RopeSettings rope;
  rope.dimensions = read_rotated_dimensions(config, head_dim, defaults);
  rope.base = read_rope_number(config, "rope_theta", 1, 1e18, defaults.rope_base);
  rope.trained_length = config.integer("max_position_embeddings", 1, kMaxContext, defaults.max_positions);

  const Config scaling = rope_scaling_of(config);
  if (scaling.has("full_attention")) scaling.reject("full_attention", "this family has one RoPE for all its layers");
  if (!defaults.has_own_scaling) read_rope_scaling(config, scaling, rope);
  return rope;
}

Extent read_head_dim(const Config& config, const Extent& hidden_size, const Extent& heads, int usual) {
  if (config.has("head_dim") || usual > 0) return {config.integer("head_dim", 1, kMaxCount, usual), "head_dim"};
  if (hidden_size.size % heads.size != 0 || hidden_size.size / heads.size > kMaxCount) {
    config.reject(heads.formula, concat("should divide `", hidden_size.formula, "`, which is ", hidden_size.size,
                                        ", into heads of at most ", kMaxCount));
  }
  return {hidden_size.size / heads.size, concat("(", hidden_size.formula, " / ", heads.formula, ")")};
}

std::vector<bool> find_sliding_layers(const Config& config, int layers, const StandardDefaults& defaults) {
  const std::vector<std::string> types = config.texts("layer_types");
  std::vector<bool> sliding(layers, true);
  if (types.empty() || defaults.has_own_layer_types) {
    if (defaults.window_rule != WindowRule::later_layers) return sliding;
    const int full = config.integer("max_window_layers", 0, kMaxCount, defaults.max_window_layers);
    std::fill_n(sliding.begin(), std::min(full, layers), false);
    return sliding;
  }
  for (int layer = 0; layer < layers; ++layer) {
    const std::string type = layer < std::ssize(types) ? types[layer] : "full_attention";
    if (type != "sliding_attention" && type != "full_attention") {
      config.reject("layer_types", R"(Tailrace runs "full_attention" and "sliding_attention")");
    }
    sliding[layer] = type == "sliding_attention" || defaults.window_rule == WindowRule::all_layers;
  }
  return sliding;
}

std::vector<int> read_windows(const Config& config, const DecoderSettings& settings, const StandardDefaults& defaults) {
  const std::string key = "sliding_window";
  const std::vector<bool> sliding = find_sliding_layers(config, settings.layers.size, defaults);
  // Mistral's families have no switch for their window.
  const bool has_switch = !defaults.use_sliding_window || defaults.window_rule == WindowRule::refused;
  if (has_switch && !config.flag("use_sliding_window", defaults.use_sliding_window)) return {};
  if (config.is_null(key) || std::ranges::count(sliding, true) == 0) return {};
  const int window = config.integer(key, 1, kMaxContext, defaults.window);
  if (defaults.window_rule == WindowRule::refused) {
    if (window == 0 || window >= settings.rope.context_limit()) return {};
    config.reject(key, concat("this family attends to its whole context of ", settings.rope.context_limit(),
                              " tokens. To keep within the window, set `max_position_embeddings` to ", window,
                              " in hf_overrides"));
  }
  std::vector<int> windows(sliding.size());
  std::ranges::transform(sliding, windows.begin(), [window](bool slides) { return slides ? window : 0; });
  return windows;
}

}  // namespace

// As in transformers 5, the older field wins: it is the one that people add by hand.
Config rope_scaling_of(const Config& config) {
  return config.object(config.object(kOldRope).keys().empty() ? kNewRope : kOldRope);
}

void read_rope_scaling(const Config& config, const Config& scaling, RopeSettings& rope) {
  rope.scaling = read_scaling_type(scaling);
  if (rope.scaling == RopeScaling::none) return;
  if (rope.scaling == RopeScaling::llama3 || rope.scaling == RopeScaling::yarn) {
    const std::string key = "original_max_position_embeddings";
    rope.original_length = (config.has(key) ? config : scaling).integer(key, 1, kMaxContext, rope.trained_length);
  }
  const bool by_lengths =
      rope.scaling == RopeScaling::yarn && !scaling.has("factor") && rope.trained_length > rope.original_length;
  rope.factor =
      by_lengths ? 1.0 * rope.trained_length / rope.original_length : scaling.number("factor", 1, kMaxRopeFactor);
  if (rope.scaling == RopeScaling::llama3) read_llama3(scaling, rope);
  if (rope.scaling == RopeScaling::yarn) read_yarn(scaling, rope);
}

std::vector<std::int32_t> read_interleaved_axes(const Config& config, int pairs,
                                                const std::vector<std::int64_t>& usual) {
  const std::string key = "mrope_section";
  const Config rope = rope_scaling_of(config);
  if (!rope.flag("mrope_interleaved", true)) rope.reject("mrope_interleaved", "this family's sections are interleaved");
  const std::vector<std::int64_t> sections = rope.has(key) ? rope.sizes(key) : usual;
  if (sections.size() != 3) rope.reject(key, "should count the pairs of time, height and width");
  // Time takes the pairs that are left once height or width has had its count.
  std::vector<std::int32_t> axes(pairs);
  for (int pair = 0; pair < pairs; ++pair) axes[pair] = pair / 3 < sections[pair % 3] ? pair % 3 : 0;
  return axes;
}

DecoderSettings read_standard_settings(const Config& config, const StandardDefaults& defaults) {
  const std::string activation = config.text("hidden_act", "silu");
  if (!defaults.reads_sizes_alone && activation != "silu" && activation != "swish") {
    config.reject("hidden_act", "Tailrace runs this family with \"silu\" only");
  }
  const UsualSizes& usual = defaults.sizes;
  DecoderSettings settings;
  settings.vocabulary = read_extent(config, "vocab_size", kMaxWidth, usual.vocabulary);
  settings.hidden_size = read_extent(config, "hidden_size", kMaxWidth, usual.hidden_size);
  settings.intermediate_size = read_extent(config, "intermediate_size", kMaxWidth, usual.intermediate_size);
  settings.layers = read_extent(config, "num_hidden_layers", kMaxCount, usual.layers);
  settings.query_heads = read_extent(config, "num_attention_heads", kMaxCount, usual.query_heads);
  const std::string kv_key = "num_key_value_heads";
  const bool is_usual =
      usual.kv_heads > 0 && !config.is_null(kv_key) && settings.query_heads.size % usual.kv_heads == 0;
  settings.kv_heads =
      config.has(kv_key) || is_usual ? read_extent(config, kv_key, kMaxCount, usual.kv_heads) : settings.query_heads;
  settings.head_dim = read_head_dim(config, settings.hidden_size, settings.query_heads, defaults.head_dim);
  settings.norm_epsilon = config.number("rms_norm_eps", 0, 1, defaults.norm_epsilon);
  if (defaults.reads_sizes_alone) return settings;
  settings.rope = read_rope(config, settings.head_dim.size, defaults);
  settings.tied_embeddings = config.flag("tie_word_embeddings", false);
  settings.windows = read_windows(config, settings, defaults);
  return settings;
}

}  // namespace tailrace
