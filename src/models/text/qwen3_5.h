#pragma once

#include <cstdint>

#include "models/families.h"

namespace tailrace {

enum class Qwen3_5Mlp : std::uint8_t {
  dense,
  experts,
  /// Intern-S2-Mobius's: the layers take turns at a few banks of experts, each of which has its router.
  banks,
};

/// The decoder of a vision model, and its MTP head if it has one that is wanted. `whole` has the top of config.json,
/// with the decoder's fields under `text_config`. The tower's tensors are left to the caller.
ModelParts read_qwen3_5_decoder(const DecoderSource& whole, Qwen3_5Mlp mlp);

}  // namespace tailrace
