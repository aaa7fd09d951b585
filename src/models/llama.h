#pragma once

#include "models/decoder_reader.h"

namespace tailrace {

struct LlamaBiases {
  bool qkv = false;
  bool attention_output = false;
  bool mlp = false;
};

/// Reads a decoder whose tensors have Llama's names.
DecoderSpec read_llama_layout(const DecoderReader& reader, const LlamaBiases& biases);

}  // namespace tailrace
