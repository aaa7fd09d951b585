// gpt-oss: attention with biases and sinks, a window in every other layer, and experts with a clamped activation.
#include "models/families.h"
#include "models/readers/experts.h"
#include "models/readers/standard_config.h"

namespace tailrace {

LlamaLayout gpt_oss_layout(const Config& config) {
  // Without these, transformers would assume a YaRN of its own.
  if (rope_scaling_of(config).keys().empty()) config.reject("rope_parameters", "should be an object");
  const bool biased = config.flag("attention_bias", true);
  LlamaLayout layout{.settings = read_standard_settings(config, {.sizes = {201088, 2880, 2880, 36, 64, 8},
                                                                 .max_positions = 131072,
                                                                 .head_dim = 64,
                                                                 .norm_epsilon = 1e-5,
                                                                 .rope_base = 150000,
                                                                 .window_rule = WindowRule::listed_layers,
                                                                 .window = 128}),
                     .biases = {.qkv = biased, .attention_output = biased},
                     .has_sinks = true};
  if (config.texts("layer_types").empty()) {
    std::vector<int>& windows = layout.settings.windows;
    for (std::size_t layer = 1; layer < windows.size(); layer += 2) windows[layer] = 0;
  }
  layout.read_mlp = [experts = read_gpt_oss_layout(config)](const DecoderReader& reader, const std::string& name,
                                                            int /*layer*/) -> SublayerBody {
    return read_gpt_oss_experts(reader, name + "mlp.", experts);
  };
  return layout;
}

}  // namespace tailrace
