#pragma once

#include "cuda/linear/kernels.h"

namespace tailrace::cuda {

/// Room for the f32 sums of a product whose inputs are split among blocks.
inline constexpr std::size_t kSplitSumsBytes = std::size_t{64} << 20U;

/// The tiling that a simple model of the card expects to be fastest. Nothing is timed, so the choice repeats.
/// `splits` is 0 to leave their number to it too; given one, every tiling adds up the same bits.
Tiling choose_tiling(const CardLimits& limits, const PackedMatrix& matrix, int rows, int splits);

/// The same for multiply_dense_sm90, which never splits.
Tiling choose_dense_tiling(const CardLimits& limits, const PackedMatrix& matrix, const Rows& input,
                           const Destination& destination);

/// Whether that tiling beats cuBLASLt, which can cut any shape evenly but needs a second pass.
bool dense_fills_card(const CardLimits& limits, const PackedMatrix& matrix, const Rows& input, const Tiling& tiling);

/// The splits of a product whose bits must not depend on its number of rows.
int invariant_splits(const PackedMatrix& matrix);

}  // namespace tailrace::cuda
