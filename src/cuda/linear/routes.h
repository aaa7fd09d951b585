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

/// cuBLASLt chooses its order of adding by the number of rows.
inline bool uses_cublas(const CardLimits& card, const Numerics& numerics) {
  return card.cublas && !numerics.batch_invariant;
}

/// Whether enough rows share a matrix to repay writing it out in 16 bits for cuBLASLt.
inline bool is_unpacked(const CardLimits& card, const Numerics& numerics, const PackedMatrix& matrix, int rows) {
  constexpr int kRowsToUnpack = 512;
  return matrix.quantized() && !card.hopper && uses_cublas(card, numerics) && rows >= kRowsToUnpack;
}

/// cuBLASLt cannot start before its input is ready.
inline bool is_tiled(const CardLimits& card, const Numerics& numerics, const PackedMatrix& matrix, int rows,
                     const Destination& destination) {
  constexpr int kMostDenseRows = 128;
  if (matrix.quantized()) return true;
  if (!card.hopper) return !uses_cublas(card, numerics);
  return rows <= kMostDenseRows || (!uses_cublas(card, numerics) && !destination.has_whole_quads());
}

/// Whether there are enough rows to repay rounding both operands to FP8.
inline bool is_rounded(const Numerics& numerics, const PackedMatrix& matrix, int rows) {
  constexpr int kRowsToRound = 512;
  return numerics.fp8_activations && rows >= kRowsToRound && matrix.inputs % kFp8Multiple == 0;
}

}  // namespace tailrace::cuda
