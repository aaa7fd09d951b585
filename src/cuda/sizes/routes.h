// Which family of kernels takes a GEMM, by its matrix and its number of rows.
#pragma once

#include "cuda/sizes/limits.h"
#include "cuda/sizes/packed.h"

namespace tailrace::cuda {

/// Up to this many rows, a GEMM runs as a GEMV: it is bound by reading the weights, and no block shares an output with
/// another.
inline constexpr int kMostGemvRows = 8;

/// The width of rows in FP8 is a multiple of this.
inline constexpr int kFp8Multiple = 16;

/// A router, or a delta net's gates. Tiles would need split-K, whose second launch costs more than all its work.
inline bool is_narrow(const PackedMatrix& matrix) { return !matrix.quantized() && matrix.panels() <= 17; }

/// The GEMV kernel adds in an order of its own, where the others all take the inputs from first to last.
inline bool takes_gemv(const GpuLimits& gpu, const Numerics& numerics, const PackedMatrix& matrix, int rows) {
  // Hopper's shortest tile multiplies whole groups as GEMV does, and copies less input.
  const bool has_short_tile = gpu.hopper && matrix.is_int4() && matrix.group_size == kChunkInputs;
  // A narrow matrix is read once for each kMostGemvRows.
  return rows <= (is_narrow(matrix) ? 6 * kMostGemvRows : has_short_tile ? 4 : 6) && !numerics.batch_invariant;
}

/// cuBLASLt chooses its order of adding by the number of rows.
inline bool uses_cublas(const GpuLimits& gpu, const Numerics& numerics) {
  return gpu.cublas && !numerics.batch_invariant;
}

/// Whether enough rows share a matrix to repay writing it out in 16 bits for cuBLASLt.
inline bool is_unpacked(const GpuLimits& gpu, const Numerics& numerics, const PackedMatrix& matrix, int rows) {
  constexpr int kRowsToUnpack = 512;
  return matrix.quantized() && !gpu.hopper && uses_cublas(gpu, numerics) && rows >= kRowsToUnpack;
}

/// cuBLASLt cannot start before its input is ready.
inline bool is_tiled(const GpuLimits& gpu, const Numerics& numerics, const PackedMatrix& matrix, int rows,
                     bool has_whole_quads) {
  constexpr int kMostDenseRows = 128;
  if (matrix.quantized()) return true;
  if (!gpu.hopper) return !uses_cublas(gpu, numerics);
  return rows <= kMostDenseRows || (!uses_cublas(gpu, numerics) && !has_whole_quads);
}

/// Whether its tiles may be read as in cuda/linear/fma_reader.cuh.
inline bool unpacks_by_fma(const GpuLimits& gpu, const PackedMatrix& matrix) {
  return gpu.hopper && matrix.is_int4() && matrix.group_size == kChunkInputs && matrix.compute_type == DType::f16;
}

/// Whether FP8 inputs can meet the matrix as it is packed. Otherwise they need a copy with one scale for each output.
inline bool takes_w8a8(const GpuLimits& gpu, const PackedMatrix& matrix) {
  return gpu.hopper && matrix.fp8 && matrix.group_size == kChunkInputs && matrix.outputs % 4 == 0;
}

/// Whether the input is rounded to FP8. A checkpoint that asks for that has not asked for new weights.
inline bool is_rounded(const GpuLimits& gpu, const Numerics& numerics, const PackedMatrix& matrix, int rows) {
  const int least_rows = takes_w8a8(gpu, matrix) ? 96 : 512;
  const bool keeps_weights = takes_w8a8(gpu, matrix) || (matrix.fp8 && matrix.scaled_by_output);
  return (numerics.fp8_activations || (numerics.declared_fp8_activations && keeps_weights)) && rows >= least_rows &&
         matrix.inputs % kFp8Multiple == 0;
}

}  // namespace tailrace::cuda
