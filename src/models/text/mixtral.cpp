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
  experts.gate = "w1";
  experts.up = "w3";
  experts.down = "w2";

  LlamaLayout layout{.settings = read_standard_settings(config, defaults)};
  layout.read_mlp = [experts](const DecoderReader& reader, const std::string& name, int /*layer*/) {
    // The second name is that of transformers 5's own modules.
    const DecoderSource& source = reader.source();
    const bool is_renamed = source.tensors.contains(concat(source.prefix, name, "mlp.gate.weight"));
    return read_experts(reader, name + (is_renamed ? "mlp." : "block_sparse_moe."), experts);
  };
  return layout;
}

}  // namespace tailrace
