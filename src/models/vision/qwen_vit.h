// What the towers of all Qwen's releases share.
#pragma once

#include <string>

#include "models/readers/vision.h"

namespace tailrace {

/// Adds the depth and the heads to `settings`, which has the widths.
void read_qwen_blocks_and_heads(const Config& config, int usual_depth, TowerSettings& settings);

/// A tower with its shape, its grid and the patch projection under `name`, but no blocks or colours.
TowerSpec start_qwen_tower(const Config& config, const VisionReader& reader, const std::string& name, bool biased);

}  // namespace tailrace
