#include "cuda/linear/linear.h"

#include <algorithm>

#include "base/error.h"
#include "cuda/linear/tiling.h"
#include "cuda/rows/rows.h"

namespace tailrace::cuda {
namespace {

/// Past this, cuBLASLt multiplies in several runs of rows.
constexpr std::size_t kMaxSumsBytes = std::size_t{256} << 20U;

/// Whether enough rows share a matrix to repay writing it out in 16 bits for cuBLASLt.
bool is_unpacked(const CardLimits& card, const PackedMatrix& matrix, int rows) {
  constexpr int kRowsToUnpack = 448;
  return matrix.quantized() && !card.hopper && rows >= kRowsToUnpack;
}

}  // namespace

Linear::Scratch Linear::carve_scratch(Carver& carver, const CardLimits& card, const StepLimits& limits) {
  std::size_t normed_bytes = 0;
  std::size_t sums_bytes = 0;
  std::size_t unpacked_bytes = 0;
  for (const MatrixUse& use : limits.matrices) {
    const PackedMatrix& matrix = packed_of(*use.matrix);
    const std::size_t rows = use.rows;
    const bool unpacked = is_unpacked(card, matrix, use.rows);
    normed_bytes = std::max(normed_bytes, rows * matrix.inputs * 2);
    if (matrix.quantized()) sums_bytes = std::max(sums_bytes, kSplitSumsBytes);
    if (unpacked) unpacked_bytes = std::max(unpacked_bytes, matrix.dense_bytes());
    if (unpacked || !matrix.quantized()) {
      sums_bytes = std::max(sums_bytes, std::min(kMaxSumsBytes, rows * matrix.padded_outputs() * sizeof(float)));
    }
  }
  return {.normed = carver.take<std::byte>(normed_bytes),
          .sums = carver.take<std::byte>(sums_bytes),
          .sums_bytes = sums_bytes,
          .unpacked = carver.take<std::byte>(unpacked_bytes),
          .blas = carver.take<std::byte>(Blas::kWorkspaceBytes)};
}

void Linear::run(Rows input, const PackedMatrix& matrix, const Rows& output, const LinearOptions& options) {
  if (input.width != matrix.inputs) {
    throw CheckpointError(concat("A matrix of this model has ", input.width,
                                 " inputs, and the CUDA kernels need a multiple of 8. Use device='cpu'."));
  }
  const Norm* norm = options.norm;
  if (norm != nullptr && !few_rows_can_normalize(input, *norm)) {
    const Rows normed = spare_input(matrix, input.count);
    normalize(launcher_, input, *norm, normed);
    input = normed;
    norm = nullptr;
  }

  const Destination destination{output,
                                matrix.bias,
                                matrix.gated,
                                options.accumulate,
                                options.activation,
                                values_of(options.output_scale),
                                options.addend,
                                options.up_addend};
  if (input.count <= kFewRows) {
    multiply_few_rows(launcher_, input, norm, matrix, destination);
  } else if (!matrix.quantized()) {
    multiply_dense(input, matrix, matrix.weights, destination);
  } else if (is_unpacked(launcher_.limits(), matrix, input.count)) {
    unpack_matrix(launcher_, matrix, scratch_.unpacked);
    multiply_dense(input, matrix, scratch_.unpacked, destination);
  } else {
    multiply_tiles(input, matrix, destination);
  }
}

void Linear::multiply_tiles(const Rows& input, const PackedMatrix& matrix, const Destination& destination) {
  const Tiling tiling = choose_tiling(launcher_.limits(), matrix, input.count);
  const Rows sums{scratch_.sums, DType::f32, tiling.splits * input.count, matrix.padded_outputs()};
  const Destination first = tiling.splits == 1 ? destination : Destination{sums};
  if (launcher_.limits().hopper) {
    multiply_tiles_sm90(launcher_, describer_, input, matrix, tiling, first);
  } else {
    multiply_tiles_sm80(launcher_, input, matrix, tiling, first);
  }
  if (tiling.splits > 1) finish_sums(launcher_, sums, tiling.splits, matrix.compute_type, destination);
}

void Linear::multiply_dense(const Rows& input, const PackedMatrix& matrix, const std::byte* weights,
                            const Destination& destination) {
  const auto multiply = [&](const Rows& rows, const Rows& output, bool accumulate) {
    blas_.multiply(rows, weights, output, accumulate, scratch_.blas, launcher_.stream());
    launcher_.separate();
  };
  if (destination.takes_bare_sums() && matrix.outputs % 8 == 0) {
    multiply(input, destination.rows, destination.accumulate);
    return;
  }
  const CardLimits& limits = launcher_.limits();
  if (limits.hopper && !matrix.quantized() && destination.has_whole_quads() &&
      dense_fills_card(limits, matrix, input.count)) {
    multiply_dense_sm90(launcher_, describer_, input, matrix, destination);
    return;
  }
  Rows sums{scratch_.sums, destination.rows.type, 0, matrix.padded_outputs()};
  const int runs = ceil_div(input.count, scratch_.sums_bytes / sums.row_bytes());
  const int run_rows = ceil_div(input.count, runs);
  for (int first = 0; first < input.count; first += run_rows) {
    sums.count = std::min(run_rows, input.count - first);
    multiply(input.slice(first, sums.count), sums, false);
    finish_sums(launcher_, sums, 1, matrix.compute_type, destination.slice(first, sums.count));
  }
}

}  // namespace tailrace::cuda
