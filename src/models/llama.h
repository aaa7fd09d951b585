#pragma once

#include "models/decoder_reader.h"

namespace tailrace {

struct LlamaBiases {
  bool qkv = false;
  bool attention_output = false;
  bool mlp = false;
};

LlamaBiases read_llama_biases(const Config& config);

/// Reads a decoder whose tensors have Llama's names, all but the head's under `body`.
DecoderSpec read_llama_layout(const DecoderReader& reader, const LlamaBiases& biases,
                              const std::string& body = "model.");

}  // namespace tailrace
