#include "models/readers/experts.h"
#include "models/readers/hybrid.h"

namespace tailrace {

ModelParts read_qwen3_next(const DecoderSource& source) {
  const Config& config = source.config;
  ExpertsLayout experts = read_expert_counts(config, "num_experts", "moe_intermediate_size", {512, 10, 512});
  experts.routing.renormalized = true;
  experts.shared_width = read_extent(config, "shared_expert_intermediate_size", kMaxWidth, 512);
  const LlamaLayout layout{.settings = read_hybrid_settings(config, {151936, 2048, 5632, 48, 16, 2})};
  return read_hybrid(source, with_qwen_experts(layout, config, experts), true);
}

}  // namespace tailrace
