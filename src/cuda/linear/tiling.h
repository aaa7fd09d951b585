#pragma once

#include "cuda/linear/kernels.h"

namespace tailrace::cuda {

/// The tiling that a simple model of the GPU expects to be fastest. Nothing is timed, so the choice repeats.
/// `splits` is 0 to leave their number to it too; given one, every tiling adds up the same bits. `may_stream` says
/// that the epilogue `suits_tiles`, as stream-K needs.
Tiling choose_tiling(const GpuLimits& limits, const PackedMatrix& matrix, int rows, int splits, bool may_stream);

/// The same for dense_gemm_sm90, which has no split-K.
Tiling choose_dense_tiling(const GpuLimits& limits, const PackedMatrix& matrix, const Rows& input,
                           const Epilogue& epilogue);
Tiling choose_w8a8_tiling(const GpuLimits& limits, const PackedMatrix& matrix, int rows);

/// Whether that tiling beats cuBLASLt, which can tile any shape evenly but needs a second pass.
bool dense_fills_gpu(const GpuLimits& limits, const PackedMatrix& matrix, const Rows& input, const Tiling& tiling);

/// The split-K count for a GEMM whose bits must not depend on its number of rows.
int invariant_splits(const PackedMatrix& matrix);

}  // namespace tailrace::cuda
