#include "models/families.h"
#include "models/readers/standard_config.h"

namespace tailrace {
namespace {

/// Despite its name, `no_rope_layers` has a 0 for each of these.
std::set<int> read_layers_without_rope(const Config& config, int layers) {
  const std::string key = "no_rope_layers";
  const int interval = config.integer("no_rope_layer_interval", 1, kMaxCount, 4);
  const std::vector<std::int64_t> listed = config.has(key) ? config.sizes(key) : std::vector<std::int64_t>();
  if (config.has(key) && std::ssize(listed) < layers) {
    config.reject(key, concat("should have a 0 or a 1 for each of the ", layers, " layers"));
  }
  std::set<int> found;
  for (int layer = 0; layer < layers; ++layer) {
    if (listed.empty() ? (layer + 1) % interval == 0 : listed[layer] == 0) found.insert(layer);
  }
  return found;
}

}  // namespace

LlamaLayout smollm3_layout(const Config& config) {
  // Listed types apply whatever the switch says. Otherwise it gives a window to the layers that have no RoPE.
  const bool lists_types = config.has("layer_types");
  DecoderSettings settings = read_standard_settings(config, {.sizes = {128256, 2048, 11008, 36, 16, 4},
                                                             .max_positions = 32768,
                                                             .rope_base = 2e6,
                                                             .window_rule = WindowRule::listed_layers,
                                                             .use_sliding_window = lists_types});
  settings.tied_embeddings = config.flag("tie_word_embeddings", true);
  settings.layers_without_rope = read_layers_without_rope(config, settings.layers.size);
  for (int layer = 0; !lists_types && layer < std::ssize(settings.windows); ++layer) {
    if (!settings.layers_without_rope.contains(layer)) settings.windows[layer] = 0;
  }
  const bool attention_bias = config.flag("attention_bias", false);
  return {.settings = settings,
          .biases = {.qkv = attention_bias, .attention_output = attention_bias, .mlp = config.flag("mlp_bias", false)}};
}

}  // namespace tailrace
