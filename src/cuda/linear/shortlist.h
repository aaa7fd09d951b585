// A GPU's side of device/shortlist.h.
#pragma once

#include "cuda/runtime.h"
#include "cuda/sizes/shortlist.h"

namespace tailrace::cuda {

void make_rough_head(Launcher& launcher, const PackedMatrix& head, const RoughHead& rough);

/// Replaces the rough `logits` that could matter by their true values, and the rest by the lowest float. A row for
/// which `reads_few` is false has all replaced.
void rescore_best(Launcher& launcher, const Rows& input, const PackedMatrix& head, const RoughHead& rough,
                  const LinearOptions& options, const Rows& logits);

}  // namespace tailrace::cuda
