#include "models/families.h"
#include "models/readers/standard_config.h"

namespace tailrace {

LlamaLayout mistral_layout(const Config& config) {
  const StandardDefaults defaults{.sizes = {32000, 4096, 14336, 32, 32, 8},
                                  .max_positions = 131072,
                                  .window_rule = WindowRule::listed_layers,
                                  .window = 4096};
  return {.settings = read_standard_settings(config, defaults)};
}

}  // namespace tailrace
