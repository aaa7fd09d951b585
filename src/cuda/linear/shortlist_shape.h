// When a head is shortlisted, and what that takes. It needs no CUDA, so that any build can plan for a card.
#pragma once

#include "cuda/weights/packed.h"

namespace tailrace::cuda {

/// Past this many rows, the true logits cost more than the copy saves.
inline constexpr int kMostShortlistedRows = 64;

inline bool has_shortlist(const PackedMatrix& matrix, const Numerics& numerics) {
  constexpr int kLeastTokens = 8192;
  return matrix.shortlisted && !matrix.quantized() && matrix.outputs >= kLeastTokens && !numerics.batch_invariant;
}

/// Its copy, with no weights yet.
inline PackedMatrix rough_shape(PackedMatrix head) {
  head.weights = nullptr;
  head.group_size = kChunkInputs;
  return head;
}

}  // namespace tailrace::cuda
