#include "models/families.h"
#include "models/readers/experts.h"
#include "models/readers/standard_config.h"

namespace tailrace {

LlamaLayout qwen3_moe_layout(const Config& config) {
  const StandardDefaults defaults{.sizes = {151936, 2048, 6144, 24, 32, 4},
                                  .max_positions = 32768,
                                  .window_rule = WindowRule::all_layers,
                                  .use_sliding_window = false,
                                  .window = 4096};
  const bool attention_bias = config.flag("attention_bias", false);
  return with_qwen_experts({.settings = read_standard_settings(config, defaults),
                            .biases = {.qkv = attention_bias, .attention_output = attention_bias},
                            .head_norms = true},
                           config, read_expert_counts(config, "num_experts", "moe_intermediate_size", {128, 8, 768}));
}

}  // namespace tailrace
