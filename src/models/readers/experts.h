#pragma once

#include <string>

#include "layers/experts.h"
#include "models/text/llama.h"

namespace tailrace {

/// A layer of experts: the router `gate`, the list `experts`, and any `shared_expert` with its `shared_expert_gate`.
struct ExpertsLayout {
  Extent count;
  int chosen = 0;
  bool renormalized = false;
  Extent intermediate_size;
  /// Of size 0 without a shared expert.
  Extent shared_width = {};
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
                                 const UsualExperts& usual);

/// Reads the layer under `name`, which ends in a dot.
ExpertsSpec read_experts(const DecoderReader& reader, const std::string& name, const ExpertsLayout& layout);

/// Gives `experts` to the layers that `mlp_only_layers` and `decoder_sparse_step` leave, as Qwen's families do.
/// `experts.renormalized` is the default of `norm_topk_prob`.
LlamaLayout with_qwen_experts(LlamaLayout layout, const Config& config, ExpertsLayout experts);

}  // namespace tailrace
