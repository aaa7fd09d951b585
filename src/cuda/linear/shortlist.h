// Beside 4-bit layers, a 16-bit head is a sixth of all that a token reads. So a 4-bit copy of it picks the tokens that
// could matter, and only those get their true logits.
#pragma once

#include "cuda/linear/shortlist_shape.h"
#include "cuda/runtime.h"

namespace tailrace::cuda {

void round_to_nibbles(Launcher& launcher, const PackedMatrix& head, const PackedMatrix& rough);

/// Replaces the best of the rough `logits` by their true values, and the rest by the lowest float. `bars` is scratch
/// for a float a row. A row that `reads_few` turns down has all replaced, slowly.
void rescore_best(Launcher& launcher, const Rows& input, const PackedMatrix& head, const SampleRow* samples,
                  float* bars, const Rows& logits);

}  // namespace tailrace::cuda
