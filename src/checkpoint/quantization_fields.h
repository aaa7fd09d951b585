#pragma once

#include "checkpoint/config.h"

namespace tailrace {

/// Throws CheckpointError for a field of a quantisation config that is switched on, has not been consulted, and is not
/// known to leave the tensors' meaning alone.
void reject_unknown_fields(const Config& fields);

}  // namespace tailrace
