// Which family of kernels takes a product, by its matrix and its number of rows.
#pragma once

#include "cuda/linear/kernels.h"

namespace tailrace::cuda {

/// The few-rows kernel adds in an order of its own, where the others all take the inputs from first to last.
inline bool is_few(const Numerics& numerics, int rows) {
  constexpr int kMostRows = 6;
  static_assert(kMostRows <= kFewRows);
  return rows <= kMostRows && !numerics.batch_invariant;
}

/// Whether enough rows share a matrix to repay writing it out in 16 bits for cuBLASLt.
inline bool is_unpacked(const CardLimits& card, const Numerics& numerics, const PackedMatrix& matrix, int rows) {
  constexpr int kRowsToUnpack = 512;
  return matrix.quantized() && !card.hopper && !numerics.batch_invariant && rows >= kRowsToUnpack;
}

/// cuBLASLt chooses its order of adding by the number of rows, and cannot start before its input is ready.
inline bool is_tiled(const CardLimits& card, const Numerics& numerics, const PackedMatrix& matrix, int rows,
                     const Destination& destination) {
  constexpr int kMostDenseRows = 128;
  if (matrix.quantized()) return true;
  if (!card.hopper) return numerics.batch_invariant;
  return rows <= kMostDenseRows || (numerics.batch_invariant && !destination.has_whole_quads());
}

/// Whether there are enough rows to repay rounding both operands to FP8.
inline bool is_rounded(const Numerics& numerics, const PackedMatrix& matrix, int rows) {
  constexpr int kRowsToRound = 512;
  return numerics.fp8_activations && rows >= kRowsToRound && matrix.inputs % kFp8Multiple == 0;
}

}  // namespace tailrace::cuda
