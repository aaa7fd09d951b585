// Gemma 3's decoder, whose norms scale by 1 + w.
#include <cmath>

#include "models/families.h"
#include "models/readers/gemma.h"
#include "models/text/gemma.h"

namespace tailrace {

DecoderSpec read_gemma3_decoder(const DecoderSource& whole) {
  const DecoderSource source = gemma_source(whole);
  const Config& config = source.config;
  if (config.flag("use_bidirectional_attention", false)) {
    config.reject("use_bidirectional_attention", "Tailrace runs this family with causal attention only");
  }
  DecoderSettings settings = read_gemma_settings(
      whole, {.sizes = {262208, 2304, 9216, 26, 8, 4}, .max_positions = 131072, .head_dim = 256, .window = 4096});
  settings.norms_add_one = true;

  // The published configs have the older fields, in which the scaling is the full layers' alone.
  const Config ropes = config.object("rope_parameters");
  const Config full = ropes.object(kFullLayer);
  const double full_base = full.number("rope_theta", 1, 1e18, config.number("rope_theta", 1, 1e18, 1e6));
  const RopeSettings full_rope =
      read_gemma_rope(config.is_off("rope_scaling") ? full : config.object("rope_scaling"), settings.rope, full_base);
  settings.rope =
      read_gemma_rope(ropes.object(kWindowedLayer), settings.rope, config.number("rope_local_base_freq", 1, 1e18, 1e4));
  const auto score_scale = static_cast<float>(1 / std::sqrt(config.number("query_pre_attn_scalar", 1e-3, 1e9, 256)));

  const DecoderReader reader(source, settings);
  return read_gemma_layers(reader, full_rope, [&](int layer) {
    const std::string name = concat(gemma_body(source), "layers.", layer, ".");
    const std::string own = name + "self_attn.";
    AttentionSpec attention = read_gemma_attention(reader, own, own, layer, read_gemma_qkv(reader, own));
    attention.score_scale = score_scale;
    attention.sees_whole_images = true;
    return read_gemma_layer(reader, name, std::move(attention), settings.intermediate_size);
  });
}

ModelParts read_gemma3_text(const DecoderSource& source) { return {.decoder = read_gemma3_decoder(source)}; }

}  // namespace tailrace
