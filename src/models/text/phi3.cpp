// Phi-4 and Phi-4-mini: a Llama whose queries, keys and values are one linear, as are its gate and up projections.
#include <algorithm>
#include <cmath>

#include "checkpoint/word_list.h"
#include "models/families.h"
#include "models/readers/standard_config.h"

namespace tailrace {
namespace {

std::vector<double> read_long_rope_factors(const Config& scaling, const char* key, int pairs) {
  const std::vector<double> factors = scaling.numbers(key);
  const auto is_sound = [](double factor) { return factor >= 1 / kMaxRopeFactor && factor <= kMaxRopeFactor; };
  if (std::ssize(factors) != pairs || !std::ranges::all_of(factors, is_sound)) {
    scaling.reject(key, concat("should have a positive number for each of the ", pairs, " pairs that rotate"));
  }
  return factors;
}

/// LongRoPE's amplitude applies to short sequences too.
void read_long_rope(const Config& config, RopeSettings& rope) {
  const Config scaling = rope_scaling_of(config);
  const std::string type_key = scaling.has("rope_type") ? "rope_type" : "type";
  const std::string type = scaling.text(type_key, "default");
  if (type == "default") return;
  // The other two are its earlier names.
  if (!is_among(" longrope su yarn ", type))
    scaling.reject(type_key, "this family's scalings are default and longrope");

  rope.scaling = RopeScaling::long_rope;
  rope.short_factors = read_long_rope_factors(scaling, "short_factor", rope.dimensions / 2);
  rope.long_factors = read_long_rope_factors(scaling, "long_factor", rope.dimensions / 2);
  const std::string key = "original_max_position_embeddings";
  const int original = config.integer(key, 2, kMaxContext, 4096);
  if (scaling.integer(key, 2, kMaxContext, original) != original) {
    scaling.reject(key, concat("the one at the top of the config counts, and is ", original, ". Make them equal"));
  }
  const double factor =
      scaling.has("factor") ? scaling.number("factor", 0, kMaxRopeFactor) : 1.0 * rope.trained_length / original;
  const double usual = std::sqrt(1 + std::log(std::max(factor, 1.0)) / std::log(original));
  rope.amplitude =
      static_cast<float>(scaling.has("attention_factor") ? scaling.number("attention_factor", 0, 100) : usual);
  rope.original_length = original;
}

}  // namespace

ModelParts read_phi3(const DecoderSource& source) {
  LlamaLayout layout{.settings = read_standard_settings(source.config, {.sizes = {32064, 3072, 8192, 32, 32},
                                                                        .max_positions = 4096,
                                                                        .norm_epsilon = 1e-5,
                                                                        .window_rule = WindowRule::all_layers,
                                                                        .takes_any_rotary_share = true,
                                                                        .has_own_scaling = true})};
  read_long_rope(source.config, layout.settings.rope);
  layout.read_mixer = [](const DecoderReader& reader, const std::string& name, int layer) {
    const MatrixSource qkv = reader.from_residual(name + "self_attn.qkv_proj", reader.settings().qkv_width(), false);
    return reader.attention(layer, qkv,
                            reader.to_residual(name + "self_attn.o_proj", reader.settings().query_width(), false));
  };
  layout.read_mlp = [](const DecoderReader& reader, const std::string& name, int /*layer*/) {
    const Extent& width = reader.settings().intermediate_size;
    return MlpSpec{
        gated(reader.from_residual(name + "mlp.gate_up_proj", {2 * width.size, "2 * " + width.formula}, false)),
        reader.to_residual(name + "mlp.down_proj", width, false)};
  };
  return {.decoder = read_llama_layout(source, layout)};
}

}  // namespace tailrace
