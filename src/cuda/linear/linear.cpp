#include "cuda/linear/linear.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "cuda/linear/shortlist.h"
#include "cuda/linear/tiling.h"
#include "cuda/rows/rows.h"
#include "cuda/sizes/routes.h"

namespace tailrace::cuda {

void Linear::use_scratch(const LinearScratch& scratch, const Needs& needs) {
  scratch_ = scratch;
  tilings_.clear();
  lookahead_ = launcher_.limits().hopper ? Lookahead(needs.matrices) : Lookahead();
  if (scratch.head != nullptr) make_rough_head(launcher_, *scratch.head, scratch.rough_head);
  scale_shifts_.clear();
  std::uint8_t* shifts = scratch.scale_shifts;
  for (const MatrixUse& use : needs.matrices) {
    const PackedMatrix& matrix =
        &packed_of(*use.matrix) == scratch.head ? scratch.rough_head.matrix : packed_of(*use.matrix);
    if (!unpacks_by_fma(launcher_.limits(), matrix) || !scale_shifts_.try_emplace(matrix.weights, shifts).second)
      continue;
    find_scale_shifts(launcher_, matrix, shifts);
    shifts += matrix.padded_outputs() / 4;
  }
  launcher_.separate();  // GEMMs read them without waiting.
}

void Linear::run(Rows input, const PackedMatrix& matrix, const Rows& output, const LinearOptions& options) {
  const Epilogue epilogue{output,
                          matrix.bias,
                          matrix.gated,
                          GateCurve::of(matrix.gating),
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

  if (options.may_round_input && is_rounded(launcher_.limits(), scratch_.numerics, matrix, input.count)) {
    if (norm != nullptr && norm->bias != nullptr) input = normalized(input, std::exchange(norm, nullptr), matrix);
    fp8_gemm(input, norm, matrix, epilogue);
  } else if (options.samples != nullptr && &matrix == scratch_.head && input.count <= kMostShortlistedRows) {
    input = normalized(input, norm, matrix);
    multiply(input, nullptr, scratch_.rough_head.matrix, epilogue);
    rescore_best(launcher_, input, matrix, scratch_.rough_head, options, output);
  } else {
    multiply(input, norm, matrix, epilogue);
  }
}

bool Linear::run_pair(const Rows& residual, const Norm& norm, const PackedMatrix& wide, const Rows& wide_output,
                      const PackedMatrix& narrow, const Rows& narrow_output) {
  const GpuLimits& limits = launcher_.limits();
  if (wide.input_order != nullptr || narrow.input_order != nullptr || residual.width != wide.inputs ||
      is_rounded(limits, scratch_.numerics, wide, residual.count)) {
    return false;
  }
  const Epilogue to_wide{wide_output, wide.bias, wide.gated, GateCurve::of(wide.gating)};
  const Epilogue to_narrow{narrow_output, narrow.bias, narrow.gated, GateCurve::of(narrow.gating)};
  if (takes_gemv(limits, scratch_.numerics, wide, residual.count) && residual.count <= kMostGemvRows &&
      is_narrow(narrow)) {
    const bool fuses_norm = gemv_can_normalize(residual, norm);
    gemv_pair(launcher_, fuses_norm ? residual : normalized(residual, &norm, wide), fuses_norm ? &norm : nullptr, wide,
              to_wide, narrow, to_narrow);
    return true;
  }
  // The narrow one goes first, so that the other's weights arrive meanwhile.
  const Rows normed = normalized(residual, &norm, wide);
  multiply(normed, nullptr, narrow, to_narrow);
  multiply(normed, nullptr, wide, to_wide);
  return true;
}

Rows Linear::normalized(const Rows& input, const Norm* norm, const PackedMatrix& matrix) {
  if (norm == nullptr) return input;
  const Rows normed = spare_input(matrix, input.count);
  normalize(input, *norm, normed);
  return normed;
}

void Linear::multiply(Rows input, const Norm* norm, const PackedMatrix& matrix, const Epilogue& epilogue) {
  const Numerics& numerics = scratch_.numerics;
  const bool is_gemv = takes_gemv(launcher_.limits(), numerics, matrix, input.count);
  if (norm != nullptr && !(is_gemv && gemv_can_normalize(input, *norm))) {
    input = normalized(input, std::exchange(norm, nullptr), matrix);
  }
  if (is_gemv) {
    gemv(launcher_, input, norm, matrix, epilogue, lookahead_.of(matrix));
  } else if (is_unpacked(launcher_.limits(), numerics, matrix, input.count)) {
    unpack_matrix(launcher_, matrix, scratch_.unpacked);
    dense_gemm(input, matrix, scratch_.unpacked, epilogue);
  } else if (is_tiled(launcher_.limits(), numerics, matrix, input.count, epilogue.has_whole_quads())) {
    tiled_gemm(input, matrix, epilogue);
  } else {
    dense_gemm(input, matrix, matrix.weights, epilogue);
  }
}

void Linear::normalize(const Rows& input, const Norm& norm, const Rows& output) {
  // In a fused launch, the order in which the squares are added depends on the number of rows.
  if (holds_reduce() && !scratch_.numerics.batch_invariant && output.type != DType::f32 &&
      can_normalize(postponed_, input, norm)) {
    launcher_.cancel_postponed();
    split_k_reduce_and_normalize(launcher_, postponed_, norm, output);
  } else {
    cuda::normalize(launcher_, input, norm, output);
  }
}

SplitRows Linear::take_split(const Rows& rows) {
  if (!holds_reduce()) return {};
  Epilogue to = postponed_.epilogue;
  const float* bias = std::exchange(to.bias, nullptr);
  const Rows addend = std::exchange(to.addend, {});
  if (!to.takes_bare_sums() || to.accumulate || !to.stores(rows)) return {};
  launcher_.cancel_postponed();
  return {static_cast<const float*>(postponed_.sums.data),
          postponed_.splits,
          rows.count,
          postponed_.sums.width,
          bias,
          addend.data};
}

void Linear::fp8_gemm(const Rows& input, const Norm* norm, const PackedMatrix& matrix, Epilogue epilogue) {
  const GpuLimits& limits = launcher_.limits();
  const bool is_w8a8 = takes_w8a8(limits, matrix);
  const Rows rounded{scratch_.fp8_input.values, DType::f8_e4m3, input.count, input.width};
  round_rows_to_fp8(launcher_, input, norm, scratch_.fp8_input, is_w8a8);
  epilogue.row_scales = scratch_.fp8_input.scales;
  if (is_w8a8) {
    const Tiling tiling = choose_w8a8_tiling(limits, matrix, input.count);
    if (tiling.splits == 1) return w8a8_gemm_sm90(launcher_, tensor_maps_, rounded, matrix, tiling, epilogue);
    const Rows sums{scratch_.sums, DType::f32, tiling.splits * input.count, matrix.padded_outputs()};
    w8a8_gemm_sm90(launcher_, tensor_maps_, rounded, matrix, tiling,
                   {.rows = sums, .row_scales = std::exchange(epilogue.row_scales, nullptr)});
    split_k_reduce(launcher_, {sums, tiling.splits, matrix.compute_type, epilogue});
    return;
  }
  round_matrix_to_fp8(launcher_, matrix, {scratch_.unpacked, scratch_.fp8_weight_scales});
  epilogue.weight_scales = scratch_.fp8_weight_scales;
  dense_gemm(rounded, matrix, scratch_.unpacked, epilogue);
}

Tiling Linear::tiling_of(const PackedMatrix& matrix, int rows, bool may_stream) {
  const auto [place, is_new] = tilings_.try_emplace(
      {matrix.outputs, matrix.inputs, Tiling::chunk_bytes(matrix), matrix.is_int4(), rows, may_stream});
  const int splits = scratch_.numerics.batch_invariant ? invariant_splits(matrix) : 0;
  if (is_new) place->second = choose_tiling(launcher_.limits(), matrix, rows, splits, may_stream);
  return place->second;
}

void Linear::start_next_on(const int* signal) {
  launcher_.postpone([this] { input_signal_ = nullptr; });  // Any other launch comes between.
  input_signal_ = signal;
}

void Linear::tiled_gemm(const Rows& input, const PackedMatrix& matrix, const Epilogue& epilogue) {
  const int splits = scratch_.numerics.batch_invariant ? invariant_splits(matrix) : 0;
  const auto multiply = [&](const Rows& rows, const Epilogue& to) {
    const Tiling tiling = tiling_of(matrix, rows.count, to.suits_tiles());
    const bool is_direct = tiling.splits == 1 && to.suits_tiles();
    const Rows sums{scratch_.sums, DType::f32, tiling.splits * rows.count, matrix.padded_outputs()};
    if (launcher_.limits().hopper) {
      const int* signal = launcher_.has_postponed() ? std::exchange(input_signal_, nullptr) : nullptr;
      if (signal != nullptr) launcher_.cancel_postponed();
      gemm_sm90(launcher_, tensor_maps_, rows, matrix, tiling, is_direct ? to : Epilogue{sums}, scratch_, signal,
                unpacks_by_fma(launcher_.limits(), matrix) ? scale_shifts_.at(matrix.weights) : nullptr);
    } else {
      gemm_sm80(launcher_, rows, matrix, tiling, is_direct ? to : Epilogue{sums}, scratch_);
    }
    if (is_direct) return;
    // A norm of these rows often comes next, and can then share the launch.
    postponed_ = {sums, tiling.splits, matrix.compute_type, to};
    input_signal_ = nullptr;
    launcher_.postpone([this] { split_k_reduce(launcher_, postponed_); });
  };
  const int least_sums = splits > 1 ? splits : epilogue.suits_tiles() ? 0 : 1;
  in_runs(input, epilogue, sizeof(float) * least_sums * matrix.padded_outputs(), multiply);
}

void Linear::dense_gemm(const Rows& input, const PackedMatrix& matrix, const std::byte* weights,
                        const Epilogue& epilogue) {
  const GpuLimits& limits = launcher_.limits();
  const bool has_cublas = uses_cublas(limits, scratch_.numerics);
  const auto multiply = [&](const Rows& rows, const Rows& output, bool accumulate) {
    blas_.multiply(rows, weights, output, accumulate, scratch_.blas, launcher_.stream());
  };
  if (has_cublas && epilogue.takes_bare_sums() && matrix.outputs % 8 == 0) {
    multiply(input, epilogue.rows, epilogue.accumulate);
    return;
  }
  if (limits.hopper && epilogue.has_whole_quads()) {
    const Tiling tiling = choose_dense_tiling(limits, matrix, input, epilogue);
    if (!has_cublas || dense_fills_gpu(limits, matrix, input, tiling)) {
      dense_gemm_sm90(launcher_, tensor_maps_, input, weights, matrix, tiling, epilogue);
      return;
    }
  }
  // Sums of FP8 values that lack their scales would overflow fp16.
  const DType quads_type = input.type == DType::f8_e4m3 ? DType::bf16 : epilogue.rows.type;
  const DType type = epilogue.has_whole_quads() ? quads_type : DType::f32;
  in_runs(input, epilogue, size_of(type) * matrix.padded_outputs(), [&](const Rows& rows, const Epilogue& to) {
    const Rows sums{scratch_.sums, type, rows.count, matrix.padded_outputs()};
    multiply(rows, sums, false);
    split_k_reduce(launcher_, {sums, 1, matrix.compute_type, to});
  });
}

template <typename Multiply>
void Linear::in_runs(const Rows& input, const Epilogue& epilogue, std::size_t row_sums_bytes, Multiply multiply) {
  const int runs = row_sums_bytes == 0 ? 1 : ceil_div(input.count, scratch_.sums_bytes / row_sums_bytes);
  const int run_rows = ceil_div(input.count, runs);
  for (int first = 0; first < input.count; first += run_rows) {
    const int count = std::min(run_rows, input.count - first);
    multiply(input.slice(first, count), epilogue.slice(first, count));
  }
}

}  // namespace tailrace::cuda
