#pragma once

#include <functional>
#include <string>

#include "models/decoder_reader.h"

namespace tailrace {

struct LlamaBiases {
  bool qkv = false;
  bool attention_output = false;
  bool mlp = false;
};

/// A decoder whose tensors have Llama's names. A family built on another changes the other's layout, then reads it.
struct LlamaLayout {
  DecoderSettings settings;
  LlamaBiases biases = {};
  /// Whether attention has `q_norm` and `k_norm`.
  bool head_norms = false;
  /// What the name of every tensor but the head's starts with.
  std::string body = "model.";
  std::string head = "lm_head";
  /// If set, it reads each layer's MLP but for the norm. `layer_name` is, say, "model.layers.3.".
  std::function<MlpSpec(const DecoderReader& reader, const std::string& layer_name, int layer)> read_mlp = nullptr;
};

// Each is defined in the file of its name.
LlamaLayout llama_layout(const Config& config);
LlamaLayout qwen2_layout(const Config& config);
LlamaLayout qwen3_layout(const Config& config);
LlamaLayout mistral_layout(const Config& config);
LlamaLayout internlm3_layout(const Config& config);

DecoderSpec read_llama_layout(const DecoderSource& source, const LlamaLayout& layout);

/// `gate_proj`, `up_proj` and `down_proj` under `name`, which ends in a dot. It has no norm.
MlpSpec read_llama_mlp(const DecoderReader& reader, const std::string& name, const Extent& width, bool biased);

}  // namespace tailrace
