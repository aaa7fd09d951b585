// What the towers of all Qwen's releases share.
#pragma once

#include <string>

#include "models/readers/vision.h"
#include "models/text/qwen3_5.h"

namespace tailrace {

/// Adds the depth and the heads to `settings`, which has the widths.
void read_qwen_blocks_and_heads(const Config& config, int usual_depth, TowerSettings& settings);

/// A tower with its shape, its grid and the patch projection under `name`, but no blocks or colours.
TowerSpec start_qwen_tower(const Config& config, const VisionReader& reader, const std::string& name, bool biased);

/// A whole model with Qwen3.5's decoder and tower.
ModelParts read_qwen3_5_parts(const DecoderSource& source, bool language_model_only, Qwen3_5Mlp mlp);

}  // namespace tailrace
