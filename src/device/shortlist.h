// What the devices and the engine must agree on about a shortlisted head; see `LinearOptions::samples`.
#pragma once

#include "base/arithmetic.h"
#include "device/sampling.h"

namespace tailrace {

/// The least number of tokens that get their true logits, for a row that reads so many of the best.
TAILRACE_HOST_DEVICE constexpr int shortlist_length(int reads_best) { return reads_best > 32 ? 8 * reads_best : 256; }

/// Whether a card's shortlist serves this row.
TAILRACE_HOST_DEVICE inline bool reads_few(const SampleRow& row) { return row.reads_best > 0 && row.reads_best <= 64; }

}  // namespace tailrace
