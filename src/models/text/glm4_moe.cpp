// GLM-4.5 to 4.7.
#include "models/readers/experts.h"
#include "models/readers/mtp.h"
#include "models/readers/standard_config.h"

namespace tailrace {

ModelParts read_glm4_moe(const DecoderSource& source) {
  const Config& config = source.config;
  const StandardDefaults defaults{
      .sizes = {151552, 4096, 10944, 46, 96, 8}, .max_positions = 131072, .norm_epsilon = 1e-5, .rotary_share = 0.5};
  const LlamaLayout layout{.settings = read_standard_settings(config, defaults),
                           .biases = {.qkv = config.flag("attention_bias", false)},
                           .head_norms = config.flag("use_qk_norm", false)};
  const ExpertsLayout experts = read_deepseek_experts(config, {.experts = {128, 8, 1408}});
  return read_with_next_layer(source, with_deepseek_experts(layout, config, experts, 1));
}

}  // namespace tailrace
