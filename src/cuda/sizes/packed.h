// The layouts of weights on a GPU.
//
// A matrix's outputs are padded with zeros. Gated, they alternate: gate 0, up 0, gate 1, up 1, and so on.
//
// A dense matrix is row-major in the compute type, so that cuBLASLt and `embed` can read it too.
//
// A 4-bit matrix is a list of panels of 32 outputs, and a panel is a list of chunks of 128 inputs. A chunk holds:
//  - 4 steps of 32 inputs, each 32 lanes of 4 words. Word j of lane 4g + t belongs to output 4g + j. Its nibbles i and
//    i + 4 are inputs 8i + 2t and 8i + 2t + 1. So one 16-byte load gives a lane its part of the A operands of four
//    MMAs, whether by mma.sync or by wgmma, and its sums are of 4 adjacent outputs.
//  - For each group in the chunk, one word an output: the scale in fp16, and above it 1024 + the zero point in fp16.
//
// An FP8 matrix has the same panels and chunks, with 8 steps of 16 inputs. Bytes 1 and 3 of a lane's word are inputs 2t
// and 2t + 1, and bytes 0 and 2 are those 8 further on. A group's word is its scale in f32. An int8 matrix is alike.
//
// An FP4 matrix has the words of any other 4-bit one, with their bits as cuda/linear/fp4.cuh arranges them. In place of
// the groups, a chunk has one word an output with a scale for each step. NVFP4 then has another, for the steps' second
// halves. The sums lack a factor for each output.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/arithmetic.h"
#include "device/device.h"

// Declared here so that a build without CUDA can size these layouts too.
struct float4;

namespace tailrace::cuda {

inline constexpr int kPanelOutputs = 32;
inline constexpr int kPanelQuads = kPanelOutputs / 4;
inline constexpr int kChunkInputs = 128;
inline constexpr int kStepInputs = 32;
inline constexpr int kChunkSteps = kChunkInputs / kStepInputs;
inline constexpr int kStepBytes = kPanelOutputs * kStepInputs / 2;
inline constexpr int kChunkNibbleBytes = kChunkSteps * kStepBytes;
inline constexpr int kGroupBytes = kPanelOutputs * 4;

/// What a kernel needs to know of a matrix.
struct PackedMatrix {
  std::byte* weights = nullptr;
  /// [padded_outputs], or null.
  float* bias = nullptr;
  /// [padded_outputs] if `fp4`: what the sums are multiplied by, before the bias.
  float* output_scales = nullptr;
  DType compute_type = DType::f16;
  bool gated = false;
  Gating gating = Gating::silu;
  /// Before gating.
  int outputs = 0;
  /// Padded with zeros to a multiple of 8.
  int inputs = 0;
  /// Zero when dense.
  int group_size = 0;
  bool fp8 = false;
  bool int8 = false;
  bool fp4 = false;
  /// All the groups of an output have the same scale.
  bool scaled_by_output = false;
  /// As in MatrixSource.
  bool shortlisted = false;
  /// Null, or [inputs]: the column of a GEMM's input that each of the matrix's inputs takes, or -1 for zero.
  std::int32_t* input_order = nullptr;

  TAILRACE_HOST_DEVICE bool quantized() const { return group_size != 0; }
  TAILRACE_HOST_DEVICE bool has_bytes() const { return fp8 || int8; }
  TAILRACE_HOST_DEVICE bool is_int4() const { return quantized() && !has_bytes() && !fp4; }
  TAILRACE_HOST_DEVICE int panels() const { return ceil_div(outputs, kPanelOutputs); }
  TAILRACE_HOST_DEVICE int padded_outputs() const { return panels() * kPanelOutputs; }
  TAILRACE_HOST_DEVICE int chunks() const { return ceil_div(inputs, kChunkInputs); }

  /// log2 of the steps for which an output has one word of scales.
  TAILRACE_HOST_DEVICE int group_shift() const { return (fp4 ? 4 * group_size : group_size) / (2 * kStepInputs); }
  /// Of a chunk, without its groups' words.
  TAILRACE_HOST_DEVICE int value_bytes() const { return has_bytes() ? 2 * kChunkNibbleBytes : kChunkNibbleBytes; }
  TAILRACE_HOST_DEVICE int chunk_bytes() const { return value_bytes() + (kChunkSteps >> group_shift()) * kGroupBytes; }

  TAILRACE_HOST_DEVICE std::byte* chunk(int panel, int index) const {
    return weights + (static_cast<std::size_t>(panel) * chunks() + index) * chunk_bytes();
  }

  std::size_t weight_bytes() const {
    return quantized() ? static_cast<std::size_t>(panels()) * chunks() * chunk_bytes() : dense_bytes();
  }
  std::size_t dense_bytes() const { return static_cast<std::size_t>(padded_outputs()) * inputs * 2; }

  /// Where output `stacked` of the MatrixSource lies.
  TAILRACE_HOST_DEVICE int place_of(int stacked) const {
    if (!gated) return stacked;
    return stacked < outputs / 2 ? 2 * stacked : 2 * (stacked - outputs / 2) + 1;
  }
};

struct GpuMatrix final : Matrix {
  using Matrix::Matrix;

  PackedMatrix packed;
  Buffer memory;
};

struct GpuVector final : Vector {
  float* values = nullptr;
  Buffer memory;
};

inline const PackedMatrix& packed_of(const Matrix& matrix) { return static_cast<const GpuMatrix&>(matrix).packed; }

/// Null for no vector.
inline const float* values_of(const Vector* vector) {
  return vector == nullptr ? nullptr : static_cast<const GpuVector*>(vector)->values;
}

inline const float4* quads_of(const Vector* vector) { return reinterpret_cast<const float4*>(values_of(vector)); }

}  // namespace tailrace::cuda
