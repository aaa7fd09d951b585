#include "models/families.h"
#include "models/readers/experts.h"
#include "models/readers/standard_config.h"

namespace tailrace {

LlamaLayout qwen2_moe_layout(const Config& config) {
  // Releases of transformers disagree on which of its layers a window applies to.
  const StandardDefaults defaults{
      .sizes = {151936, 2048, 5632, 24, 16, 16}, .max_positions = 32768, .use_sliding_window = false, .window = 4096};
  ExpertsLayout experts = read_expert_counts(config, "num_experts", "moe_intermediate_size", {60, 4, 1408});
  experts.shared_width = read_extent(config, "shared_expert_intermediate_size", kMaxWidth, 5632);
  return with_qwen_experts(
      {.settings = read_standard_settings(config, defaults), .biases = {.qkv = config.flag("qkv_bias", true)}}, config,
      experts);
}

}  // namespace tailrace
