#pragma once

#include <cuda_runtime_api.h>

#include "cuda/weights/packed.h"

namespace tailrace::cuda {

/// The inputs in one row of GPTQ's weights.
inline constexpr int kGptqRowInputs = 8;

/// Consecutive rows of a stored tensor, copied to the card as they are.
struct StagedRows {
  const std::byte* data = nullptr;
  DType type = DType::f32;
  int first = 0;
  int count = 0;
  /// Elements in a row.
  int width = 0;
};

/// Outputs [first_stored, first_stored + count) of a stored matrix, which stand from `first_stacked` on in `matrix`.
struct Placement {
  PackedMatrix matrix;
  int first_stored = 0;
  int first_stacked = 0;
  int count = 0;
  /// The stored inputs that `matrix` takes.
  int first_input = 0;
  int inputs = 0;
  /// A multiple of the matrix's own.
  int stored_group_size = 0;
  int zero_offset = 0;
};

/// Moves what `staged` holds of `placement` into the packed layout.
using Repack = void (*)(const StagedRows& staged, const Placement& placement, cudaStream_t stream);

void repack_dense(const StagedRows& staged, const Placement& placement, cudaStream_t stream);
void repack_bias(const StagedRows& staged, const Placement& placement, cudaStream_t stream);
/// Of weights, `staged` holds whole steps.
void repack_awq_weights(const StagedRows& staged, const Placement& placement, cudaStream_t stream);
void repack_gptq_weights(const StagedRows& staged, const Placement& placement, cudaStream_t stream);
void repack_awq_zeros(const StagedRows& staged, const Placement& placement, cudaStream_t stream);
void repack_gptq_zeros(const StagedRows& staged, const Placement& placement, cudaStream_t stream);
void repack_scales(const StagedRows& staged, const Placement& placement, cudaStream_t stream);

/// `staged` has rows of one element, and `vector` is the whole destination.
void widen_vector(const StagedRows& staged, float* vector, cudaStream_t stream);

}  // namespace tailrace::cuda
