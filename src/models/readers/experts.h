#pragma once

#include <string>

#include "layers/experts.h"
#include "models/text/llama.h"

namespace tailrace {

/// A layer of experts: the router, the list `experts`, and any shared expert. That is `shared_expert` with its
/// `shared_expert_gate`, or without a gate `shared_experts`.
struct ExpertsLayout {
  Extent count;
  Routing routing;
  Extent intermediate_size;
  /// Of size 0 without a shared expert.
  Extent shared_width = {};
  Gating gating = Gating::silu;
  std::string router = "gate";
  /// Empty, or the name of the tensor of `ExpertSet::choice_biases`.
  std::string choice_biases = {};
  /// The names of an expert's three linears.
  std::string gate = "gate_proj";
  std::string up = "up_proj";
  std::string down = "down_proj";
};

/// What a family's own config class assumes for a field that config.json leaves out.
struct UsualExperts {
  int count = 0;
  int chosen = 0;
  int intermediate_size = 0;
};

/// Reads how many experts there are and how many a token takes. `count_key` is the family's own name for the first.
ExpertsLayout read_expert_counts(const Config& config, const std::string& count_key, const std::string& size_key,
                                 const UsualExperts& usual, const std::string& chosen_key = "num_experts_per_tok");

/// Reads the layer under `name`, which ends in a dot.
ExpertsSpec read_experts(const DecoderReader& reader, const std::string& name, const ExpertsLayout& layout);

/// The last part of that, for a layer whose other experts lie elsewhere.
ExpertsSpec with_shared_expert(ExpertsSpec spec, const DecoderReader& reader, const std::string& name,
                               const ExpertsLayout& layout);

/// As `read_experts`, with the router's own norm and the scale of each expert that Gemma 4 has.
ExpertsSpec read_gemma_experts(const DecoderReader& reader, const std::string& name, ExpertsLayout layout);

/// Reads them under Mixtral's names.
SublayerReader mixtral_experts(ExpertsLayout experts);

ExpertsLayout read_gpt_oss_layout(const Config& config);
/// They have biases, and are fused with the gate's and the up projection's outputs alternating.
ExpertsSpec read_gpt_oss_experts(const DecoderReader& reader, const std::string& name, const ExpertsLayout& layout);

/// The defaults of a family whose config has DeepSeek's fields.
struct UsualRouter {
  UsualExperts experts;
  int shared = 1;
  int groups = 1;
  int kept_groups = 1;
  double scale = 1;
  bool renormalized = true;
  /// DeepSeek-V3's router, or else V2's softmax.
  bool sigmoid = true;
};

ExpertsLayout read_deepseek_experts(const Config& config, const UsualRouter& usual);

/// Gives `experts` to the layers that `first_k_dense_replace` or `mlp_layer_types` leave, and to any after the last.
LlamaLayout with_deepseek_experts(LlamaLayout layout, const Config& config, const ExpertsLayout& experts,
                                  int usual_dense_layers);

/// Gives `experts` to the layers that `mlp_only_layers` and `decoder_sparse_step` leave, as Qwen's families do.
/// `experts.routing.renormalized` is the default of `norm_topk_prob`.
LlamaLayout with_qwen_experts(LlamaLayout layout, const Config& config, ExpertsLayout experts);

}  // namespace tailrace
