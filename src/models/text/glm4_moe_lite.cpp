// GLM-4.7-Flash.
#include "models/readers/experts.h"
#include "models/readers/latent_attention.h"
#include "models/readers/mtp.h"

namespace tailrace {

ModelParts read_glm4_moe_lite(const DecoderSource& source) {
  const Config& config = source.config;
  const ExpertsLayout experts = read_deepseek_experts(config, {.experts = {64, 4, 1536}, .scale = 1.8});
  const LlamaLayout layout =
      latent_layout(config, {.sizes = {154880, 2048, 10240, 47, 20}, .max_positions = 202752, .norm_epsilon = 1e-5},
                    {.query_rank = 768, .plain_dim = 192, .value_dim = 256});
  return read_with_next_layer(source, with_deepseek_experts(layout, config, experts, 1));
}

}  // namespace tailrace
