#include "models/families.h"
#include "models/readers/standard_config.h"

namespace tailrace {

LlamaLayout qwen3_layout(const Config& config) {
  const StandardDefaults defaults{.sizes = {151936, 4096, 22016, 32, 32, 32},
                                  .max_positions = 32768,
                                  .head_dim = 128,
                                  .window_rule = WindowRule::later_layers,
                                  .use_sliding_window = false,
                                  .window = 4096};
  const bool attention_bias = config.flag("attention_bias", false);
  return {.settings = read_standard_settings(config, defaults),
          .biases = {.qkv = attention_bias, .attention_output = attention_bias},
          .head_norms = true};
}

}  // namespace tailrace
