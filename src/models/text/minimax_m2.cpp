// MiniMax-M2: Mixtral's names, a sigmoid router, and query and key norms over all the heads together.
#include "models/families.h"
#include "models/readers/experts.h"
#include "models/readers/standard_config.h"

namespace tailrace {
namespace {

/// The authors' code reads these, and transformers' assumes them.
void reject_other_minimax(const Config& config) {
  for (const char* key : {"use_qk_norm", "use_routing_bias"}) {
    if (!config.flag(key, true)) config.reject(key, "Tailrace runs this family with true only");
  }
  for (const auto& [key, usual] : {std::pair{"qk_norm_type", "per_layer"}, {"scoring_func", "sigmoid"}}) {
    if (config.text(key, usual) != usual)
      config.reject(key, concat("Tailrace runs this family with \"", usual, "\" only"));
  }
  if (config.integer("shared_intermediate_size", 0, kMaxWidth, 0) != 0) {
    config.reject("shared_intermediate_size", "this family has no shared expert");
  }
}

}  // namespace

LlamaLayout minimax_m2_layout(const Config& config) {
  reject_other_minimax(config);
  const int head_dim = config.integer("head_dim", 1, kMaxCount, 128);
  const int rotated = config.integer("rotary_dim", 2, head_dim, head_dim);
  if (rotated % 2 != 0) config.reject("rotary_dim", "should be even");
  // A quarter more keeps the share's product with the head's size from rounding down.
  const StandardDefaults defaults{.sizes = {200064, 3072, 1536, 62, 48, 8},
                                  .max_positions = 196608,
                                  .head_dim = 128,
                                  .rope_base = 5e6,
                                  .rotary_share = std::min((rotated + 0.25) / head_dim, 1.0),
                                  .takes_any_rotary_share = true};
  ExpertsLayout experts = read_expert_counts(config, "num_local_experts", "intermediate_size", {256, 8, 1536});
  experts.routing.sigmoid = experts.routing.renormalized = true;
  experts.choice_biases = "e_score_correction_bias";

  return {
      .settings = read_standard_settings(config, defaults), .joint_norms = true, .read_mlp = mixtral_experts(experts)};
}

}  // namespace tailrace
