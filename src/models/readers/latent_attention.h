#pragma once

#include "models/readers/standard_config.h"
#include "models/text/llama.h"

namespace tailrace {

/// The defaults of a family with latent attention.
struct UsualLatents {
  int query_rank = 1536;
  int plain_dim = 128;
  int value_dim = 128;
};

/// The layout of a decoder with DeepSeek's attention in every layer, and with dense MLPs.
LlamaLayout latent_layout(const Config& config, StandardDefaults defaults, const UsualLatents& usual);

}  // namespace tailrace
