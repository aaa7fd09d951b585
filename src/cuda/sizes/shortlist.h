// When a head is shortlisted, and what that takes. It needs no CUDA, so that any build can plan for a GPU.
#pragma once

#include "cuda/sizes/packed.h"
#include "device/shortlist.h"

namespace tailrace::cuda {

/// Past this many rows, the copy is no faster than the head.
inline constexpr int kMostShortlistedRows = 64;

inline bool has_shortlist(const PackedMatrix& matrix, const Numerics& numerics) {
  return matrix.shortlisted && !matrix.quantized() && matrix.outputs >= kLeastShortlistedTokens &&
         !numerics.batch_invariant;
}

/// Its copy, with no weights yet.
inline PackedMatrix rough_shape(PackedMatrix head) {
  head.weights = nullptr;
  head.group_size = kChunkInputs;
  return head;
}

/// A head's rough copy, and the scratch memory that goes with it.
struct RoughHead {
  PackedMatrix matrix;
  /// [inputs]: what was taken off every row before rounding.
  float* centre = nullptr;
  /// [kMostShortlistedRows], in terms of the rough logits.
  float* bars = nullptr;
  /// [chunks, kMostShortlistedRows].
  float* energies = nullptr;
};

}  // namespace tailrace::cuda
