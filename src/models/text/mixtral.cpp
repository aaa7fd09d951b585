#include "models/families.h"
#include "models/readers/experts.h"
#include "models/readers/standard_config.h"

namespace tailrace {

LlamaLayout mixtral_layout(const Config& config) {
  const StandardDefaults defaults{.sizes = {32000, 4096, 14336, 32, 32, 8},
                                  .max_positions = 131072,
                                  .norm_epsilon = 1e-5,
                                  .rope_base = 1e6,
                                  .window_rule = WindowRule::all_layers};
  ExpertsLayout experts = read_expert_counts(config, "num_local_experts", "intermediate_size", {8, 2, 14336});
  experts.routing.renormalized = true;
  return {.settings = read_standard_settings(config, defaults), .read_mlp = mixtral_experts(experts)};
}

}  // namespace tailrace
