// A layer's terms on their way between ranks, in half the bytes of the f32 residual that they are added to.
#pragma once

#include "cuda/runtime.h"

namespace tailrace::cuda {

/// Rounds `rows` to the 16-bit `terms`, after taking off `residual` unless that is empty. fp16 terms are scaled down,
/// so that a model's massive activations fit.
void pack_terms(Launcher& launcher, const Rows& rows, const Rows& residual, const Rows& terms);

/// Adds `terms` to `residual`, and copies that to `rows`.
void add_packed_terms(Launcher& launcher, const Rows& terms, const Rows& residual, const Rows& rows);

}  // namespace tailrace::cuda
