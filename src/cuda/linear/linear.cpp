#include "cuda/linear/linear.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "cuda/linear/routes.h"
#include "cuda/linear/shortlist.h"
#include "cuda/linear/tiling.h"
#include "cuda/rows/rows.h"

namespace tailrace::cuda {

void Linear::use_scratch(const LinearScratch& scratch) {
  scratch_ = scratch;
  if (scratch.head != nullptr) make_rough_head(launcher_, *scratch.head, scratch.rough_head);
}

void Linear::run(Rows input, const PackedMatrix& matrix, const Rows& output, const LinearOptions& options) {
  const Destination destination{output,
                                matrix.bias,
                                matrix.gated,
                                options.accumulate,
                                options.activation,
                                values_of(options.output_scale),
                                options.addend,
                                options.up_addend};
  const Norm* norm = options.norm;
  if (matrix.input_order != nullptr) {
    const Rows reordered = spare_input(matrix, input.count);
    reorder_columns(launcher_, input, std::exchange(norm, nullptr), matrix.input_order, reordered);
    input = reordered;
  }
  if (input.width != matrix.inputs) {
    throw CheckpointError(concat("A matrix of this model has ", input.width,
                                 " inputs, and the CUDA kernels need a multiple of 8. Use device='cpu'."));
  }

  if (options.may_round_input && is_rounded(scratch_.numerics, matrix, input.count)) {
    if (norm != nullptr && norm->bias != nullptr) input = normalized(input, std::exchange(norm, nullptr), matrix);
    multiply_in_fp8(input, norm, matrix, destination);
  } else if (options.samples != nullptr && &matrix == scratch_.head && input.count <= kMostShortlistedRows) {
    input = normalized(input, norm, matrix);
    multiply(input, nullptr, scratch_.rough_head.matrix, destination);
    rescore_best(launcher_, input, matrix, scratch_.rough_head, options, output);
  } else {
    multiply(input, norm, matrix, destination);
  }
}

Rows Linear::normalized(const Rows& input, const Norm* norm, const PackedMatrix& matrix) {
  if (norm == nullptr) return input;
  const Rows normed = spare_input(matrix, input.count);
  normalize(input, *norm, normed);
  return normed;
}

void Linear::multiply(Rows input, const Norm* norm, const PackedMatrix& matrix, const Destination& destination) {
  const Numerics& numerics = scratch_.numerics;
  const bool has_few_rows = is_few(numerics, input.count);
  if (norm != nullptr && !(has_few_rows && few_rows_can_normalize(input, *norm))) {
    input = normalized(input, std::exchange(norm, nullptr), matrix);
  }
  if (has_few_rows) {
    multiply_few_rows(launcher_, input, norm, matrix, destination);
  } else if (is_unpacked(launcher_.limits(), numerics, matrix, input.count)) {
    unpack_matrix(launcher_, matrix, scratch_.unpacked);
    multiply_dense(input, matrix, scratch_.unpacked, destination);
  } else if (is_tiled(launcher_.limits(), numerics, matrix, input.count, destination)) {
    multiply_tiles(input, matrix, destination);
  } else {
    multiply_dense(input, matrix, matrix.weights, destination);
  }
}

void Linear::normalize(const Rows& input, const Norm& norm, const Rows& output) {
  // Merged, the order of adding up the squares depends on the number of rows.
  if (launcher_.has_postponed() && !scratch_.numerics.batch_invariant && output.type != DType::f32 &&
      can_normalize(postponed_, input, norm)) {
    launcher_.cancel_postponed();
    finish_and_normalize(launcher_, postponed_, norm, output);
  } else {
    cuda::normalize(launcher_, input, norm, output);
  }
}

void Linear::multiply_in_fp8(const Rows& input, const Norm* norm, const PackedMatrix& matrix, Destination destination) {
  round_rows_to_fp8(launcher_, input, norm, scratch_.fp8_input);
  round_matrix_to_fp8(launcher_, matrix, {scratch_.unpacked, scratch_.fp8_weight_scales});
  destination.row_scales = scratch_.fp8_input.scales;
  destination.weight_scales = scratch_.fp8_weight_scales;
  multiply_dense({scratch_.fp8_input.values, DType::f8_e4m3, input.count, input.width}, matrix, scratch_.unpacked,
                 destination);
}

void Linear::multiply_tiles(const Rows& input, const PackedMatrix& matrix, const Destination& destination) {
  const int splits = scratch_.numerics.batch_invariant ? invariant_splits(matrix) : 0;
  const auto multiply = [&](const Rows& rows, const Destination& to) {
    const Tiling tiling = choose_tiling(launcher_.limits(), matrix, rows.count, splits);
    const bool is_direct = tiling.splits == 1 && to.suits_tiles();
    const Rows sums{scratch_.sums, DType::f32, tiling.splits * rows.count, matrix.padded_outputs()};
    if (launcher_.limits().hopper) {
      multiply_tiles_sm90(launcher_, describer_, rows, matrix, tiling, is_direct ? to : Destination{sums},
                          rows.data == last_tiled_output_);
    } else {
      multiply_tiles_sm80(launcher_, rows, matrix, tiling, is_direct ? to : Destination{sums});
    }
    last_tiled_output_ = is_direct ? to.rows.data : nullptr;
    if (is_direct) return;
    // A norm of these rows often comes next, and can then share the launch.
    postponed_ = {sums, tiling.splits, matrix.compute_type, to};
    launcher_.postpone([this] { finish_sums(launcher_, postponed_); });
  };
  const int least_sums = splits > 1 ? splits : destination.suits_tiles() ? 0 : 1;
  in_runs(input, destination, sizeof(float) * least_sums * matrix.padded_outputs(), multiply);
}

void Linear::multiply_dense(const Rows& input, const PackedMatrix& matrix, const std::byte* weights,
                            const Destination& destination) {
  const CardLimits& limits = launcher_.limits();
  const bool has_cublas = uses_cublas(limits, scratch_.numerics);
  const auto multiply = [&](const Rows& rows, const Rows& output, bool accumulate) {
    blas_.multiply(rows, weights, output, accumulate, scratch_.blas, launcher_.stream());
  };
  if (has_cublas && destination.takes_bare_sums() && matrix.outputs % 8 == 0) {
    multiply(input, destination.rows, destination.accumulate);
    return;
  }
  if (limits.hopper && destination.has_whole_quads()) {
    const Tiling tiling = choose_dense_tiling(limits, matrix, input, destination);
    if (!has_cublas || dense_fills_card(limits, matrix, input, tiling)) {
      multiply_dense_sm90(launcher_, describer_, input, weights, matrix, tiling, destination);
      return;
    }
  }
  // Sums of FP8 values that lack their scales would overflow fp16.
  const DType quads_type = input.type == DType::f8_e4m3 ? DType::bf16 : destination.rows.type;
  const DType type = destination.has_whole_quads() ? quads_type : DType::f32;
  in_runs(input, destination, size_of(type) * matrix.padded_outputs(), [&](const Rows& rows, const Destination& to) {
    const Rows sums{scratch_.sums, type, rows.count, matrix.padded_outputs()};
    multiply(rows, sums, false);
    finish_sums(launcher_, {sums, 1, matrix.compute_type, to});
  });
}

template <typename Multiply>
void Linear::in_runs(const Rows& input, const Destination& destination, std::size_t row_sums_bytes, Multiply multiply) {
  const int runs = row_sums_bytes == 0 ? 1 : ceil_div(input.count, scratch_.sums_bytes / row_sums_bytes);
  const int run_rows = ceil_div(input.count, runs);
  for (int first = 0; first < input.count; first += run_rows) {
    const int count = std::min(run_rows, input.count - first);
    multiply(input.slice(first, count), destination.slice(first, count));
  }
}

}  // namespace tailrace::cuda
