#pragma once

#include <cuda_runtime_api.h>

#include "cuda/sizes/packed.h"

namespace tailrace::cuda {

/// The inputs in one row of GPTQ's weights.
inline constexpr int kGptqRowInputs = 8;

/// Whether the rows of a format's tensors belong to outputs, rather than to inputs or groups.
TAILRACE_HOST_DEVICE inline bool has_output_rows(WeightFormat format) {
  return format != WeightFormat::awq && format != WeightFormat::gptq;
}

/// Consecutive rows of a stored tensor, copied to the GPU as they are.
struct StagedRows {
  const std::byte* data = nullptr;
  DType type = DType::f32;
  int first = 0;
  int count = 0;
  /// Elements in a row.
  int width = 0;
};

/// Outputs [first_stored, first_stored + count) of a stored matrix, which stand from `first_stacked` on in `matrix`.
struct SliceLayout {
  PackedMatrix matrix;
  int first_stored = 0;
  int first_stacked = 0;
  int count = 0;
  /// The stored inputs that `matrix` takes.
  int first_input = 0;
  int inputs = 0;
  WeightFormat format = WeightFormat::dense;
  /// The stored outputs and inputs that share a scale.
  int scale_outputs = 1;
  int scale_inputs = 0;
  int zero_offset = 0;
  float global_scale = 1;
  /// Every zero point is 8, and none is stored.
  bool is_symmetric = false;
  /// With `PackedMatrix::input_order`: on the GPU, `InputOrder::stored_group` of each group.
  const std::int32_t* stored_groups = nullptr;
};

/// Moves what `staged` holds of `layout` into the packed layout.
using Repack = void (*)(const StagedRows& staged, const SliceLayout& layout, cudaStream_t stream);

void repack_dense(const StagedRows& staged, const SliceLayout& layout, cudaStream_t stream);
void repack_bias(const StagedRows& staged, const SliceLayout& layout, cudaStream_t stream);
/// For these two, `staged` holds whole steps.
void repack_awq_weights(const StagedRows& staged, const SliceLayout& layout, cudaStream_t stream);
void repack_gptq_weights(const StagedRows& staged, const SliceLayout& layout, cudaStream_t stream);
void repack_int4_weights(const StagedRows& staged, const SliceLayout& layout, cudaStream_t stream);
void repack_byte_weights(const StagedRows& staged, const SliceLayout& layout, cudaStream_t stream);
void repack_fp4_weights(const StagedRows& staged, const SliceLayout& layout, cudaStream_t stream);
void repack_fp4_scales(const StagedRows& staged, const SliceLayout& layout, cudaStream_t stream);
void repack_zeros(const StagedRows& staged, const SliceLayout& layout, cudaStream_t stream);
void repack_scales(const StagedRows& staged, const SliceLayout& layout, cudaStream_t stream);

/// `staged` has rows of one element, and `vector` is the whole destination.
void widen_vector(const StagedRows& staged, float* vector, cudaStream_t stream);

}  // namespace tailrace::cuda
