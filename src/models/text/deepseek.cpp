// DeepSeek-V2 and V3. Kimi K2 is a V3 under another name.
#include "models/readers/experts.h"
#include "models/readers/latent_attention.h"
#include "models/readers/mtp.h"

namespace tailrace {

ModelParts read_deepseek_v2(const DecoderSource& source) {
  const Config& config = source.config;
  if (config.flag("mlp_bias", false)) config.reject("mlp_bias", "Tailrace runs this family's MLPs without biases");
  if (!config.is_on("rope_interleave", true)) config.reject("rope_interleave", "this family's RoPE pairs neighbours");
  const ExpertsLayout experts =
      read_deepseek_experts(config, {.experts = {64, 0, 1407}, .shared = 2, .renormalized = false, .sigmoid = false});
  const LlamaLayout layout = latent_layout(config, {.sizes = {102400, 4096, 11008, 32, 32}}, {});
  return read_with_next_layer(source, with_deepseek_experts(layout, config, experts, 0));
}

ModelParts read_deepseek_v3(const DecoderSource& source) {
  const Config& config = source.config;
  const ExpertsLayout experts =
      read_deepseek_experts(config, {.experts = {256, 8, 2048}, .groups = 8, .kept_groups = 4, .scale = 2.5});
  const LlamaLayout layout =
      latent_layout(config, {.sizes = {129280, 7168, 18432, 61, 128}, .max_positions = 4096}, {});
  return read_with_next_layer(source, with_deepseek_experts(layout, config, experts, 3));
}

ModelParts read_kimi_k2(const DecoderSource& source) { return read_deepseek_v3(source); }

}  // namespace tailrace
