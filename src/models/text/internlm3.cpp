#include "models/families.h"
#include "models/readers/standard_config.h"

namespace tailrace {

LlamaLayout internlm3_layout(const Config& config) {
  const bool bias = config.flag("bias", false);
  return {.settings = read_standard_settings(config, {.max_positions = 32768}),
          .biases = {.qkv = config.flag("qkv_bias", false), .attention_output = bias, .mlp = bias}};
}

}  // namespace tailrace
