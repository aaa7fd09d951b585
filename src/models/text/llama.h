#pragma once

#include <functional>
#include <string>

#include "models/readers/decoder.h"

namespace tailrace {

struct LlamaBiases {
  bool qkv = false;
  bool attention_output = false;
  bool mlp = false;
};

/// `layer_name` is, say, "model.layers.3.".
using SublayerReader =
    std::function<SublayerBody(const DecoderReader& reader, const std::string& layer_name, int layer)>;

/// A decoder whose tensors have Llama's names. A family built on another changes the other's layout, then reads it.
struct LlamaLayout {
  DecoderSettings settings;
  LlamaBiases biases = {};
  /// Whether attention has `q_norm` and `k_norm`.
  bool head_norms = false;
  /// Whether it has those, but each over all the heads together.
  bool joint_norms = false;
  bool has_sinks = false;
  /// What the name of every tensor but the head's starts with.
  std::string body = "model.";
  std::string head = "lm_head";
  /// If set, it reads each layer's MLP or experts.
  SublayerReader read_mlp = nullptr;
  /// If set, it reads each layer's attention, or what stands in its place.
  SublayerReader read_mixer = nullptr;
};

DecoderSpec read_llama_layout(const DecoderSource& source, const LlamaLayout& layout);
/// One of its layers. `name` ends in a dot.
LayerSpec read_llama_layer(const DecoderReader& reader, const std::string& name, int index, const LlamaLayout& layout);

/// The decoder of a vision model that transformers lays out as LLaVA. `source` is the whole model.
DecoderSpec read_llava_decoder(const DecoderSource& source, LlamaLayout layout);

/// `gate_proj`, `up_proj` and `down_proj` under `name`, which ends in a dot.
MlpSpec read_llama_mlp(const DecoderReader& reader, const std::string& name, const Extent& intermediate_size,
                       bool biased, Gating gating = Gating::silu);

}  // namespace tailrace
