#pragma once

#include "models/families.h"
#include "models/readers/standard_config.h"

// Qwen's hybrids, in which most layers have a gated delta net in place of attention.
namespace tailrace {

/// Reads the fields that they share. `sizes` are the family's usual ones.
DecoderSettings read_hybrid_settings(const Config& config, const UsualSizes& sizes);

/// The decoder, and any MTP head. `layout` gives the settings, the names and the MLPs. `is_grouped`: the delta net has
/// Qwen3-Next's two projections, whose outputs are grouped by key head, and not Qwen3.5's four.
ModelParts read_hybrid(const DecoderSource& source, LlamaLayout layout, bool is_grouped);

}  // namespace tailrace
