#pragma once

#include <string_view>

#include "checkpoint/config.h"

namespace tailrace {

/// Throws CheckpointError, naming what we lack, if `model_type` is that of a well-known family that we cannot run.
void reject_missing_family(const Config& config, std::string_view model_type);

}  // namespace tailrace
