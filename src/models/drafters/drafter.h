#pragma once

#include "checkpoint/problems.h"
#include "models/model.h"

namespace tailrace {

/// Reads a learned drafter's config and tensor headers, and checks them against `target`. Throws as `open_model` does.
/// If it adds to `problems`, what it returns must not be loaded.
DrafterSpec read_drafter(const DrafterOptions& options, const DecoderSpec& target, Problems* problems);

/// Gives a checkpoint's own MTP head its count of drafts, and rounds it as other drafters are.
DrafterSpec finish_mtp(DrafterSpec spec, const DrafterOptions& options);

}  // namespace tailrace
