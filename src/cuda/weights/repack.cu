#include <algorithm>

#include "cuda/primitives.cuh"
#include "cuda/runtime.h"
#include "cuda/weights/repack.h"

namespace tailrace::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWordOutputs = 8;

__device__ float staged_value(const StagedRows& staged, size_t index) {
  if (staged.type == DType::f16) return __half2float(reinterpret_cast<const half*>(staged.data)[index]);
  if (staged.type == DType::bf16) return __bfloat162float(reinterpret_cast<const bfloat16*>(staged.data)[index]);
  return reinterpret_cast<const float*>(staged.data)[index];
}

__device__ uint32_t staged_word(const StagedRows& staged, int row, int column) {
  return reinterpret_cast<const uint32_t*>(staged.data)[static_cast<size_t>(row) * staged.width + column];
}

__device__ uint32_t awq_nibble(uint32_t word, int output) { return (word >> (4 * (output / 2 + output % 2 * 4))) & 15; }

/// The word of one output that one lane of a quad reads in a step.
__device__ uint32_t& step_word(const PackedMatrix& matrix, int step, int place, int quad_lane) {
  const int lane = place % kPanelOutputs / 4 * 4 + quad_lane;
  std::byte* chunk = matrix.chunk(place / kPanelOutputs, step / kChunkSteps);
  return reinterpret_cast<uint32_t*>(chunk + step % kChunkSteps * kStepBytes)[lane * 4 + place % 4];
}

/// The scale, then the zero point, of one group and output.
__device__ half* group_entry(const PackedMatrix& matrix, int group, int place) {
  const int chunk_groups = kChunkInputs / matrix.group_size;
  std::byte* groups = matrix.chunk(place / kPanelOutputs, group / chunk_groups) + kChunkNibbleBytes;
  return reinterpret_cast<half*>(groups + group % chunk_groups * kGroupBytes) + place % kPanelOutputs * 2;
}

/// Calls `visit(row, column)` once for each cell.
template <typename Visit>
__global__ void visit_cells(int rows, int columns, Visit visit) {
  const size_t cell = static_cast<size_t>(blockIdx.x) * kThreads + threadIdx.x;
  if (cell / columns < rows) visit(static_cast<int>(cell / columns), static_cast<int>(cell % columns));
}

template <typename Visit>
void for_each_cell(int rows, int columns, cudaStream_t stream, Visit visit) {
  if (rows <= 0) return;
  visit_cells<<<ceil_div(static_cast<size_t>(rows) * columns, kThreads), kThreads, 0, stream>>>(rows, columns, visit);
  check(cudaGetLastError(), "repacking weights");
}

/// Sets half number `field` of each group's entries to `value_of(staged row, stored output)`.
template <typename ValueOf>
void repack_groups(const StagedRows& staged, const Placement& placement, int field, cudaStream_t stream,
                   ValueOf value_of) {
  const int groups = placement.inputs / placement.matrix.group_size;
  for_each_cell(
      groups, placement.count, stream, [staged, placement, field, value_of] __device__(int group, int output) {
        const int row =
            (placement.first_input + group * placement.matrix.group_size) / placement.stored_group_size - staged.first;
        if (row < 0 || row >= staged.count) return;
        const int place = placement.matrix.place_of(placement.first_stacked + output);
        group_entry(placement.matrix, group, place)[field] =
            __float2half_rn(value_of(row, placement.first_stored + output));
      });
}

/// The part of a placement that lies in staged rows, where a row is an output.
Placement overlap(const StagedRows& staged, const Placement& placement) {
  const int first = std::max(staged.first, placement.first_stored);
  const int end = std::min(staged.first + staged.count, placement.first_stored + placement.count);
  Placement part = placement;
  part.first_stored = first;
  part.first_stacked += first - placement.first_stored;
  part.count = end - first;
  return part;
}

}  // namespace

void repack_dense(const StagedRows& staged, const Placement& placement, cudaStream_t stream) {
  const Placement part = overlap(staged, placement);
  for_each_cell(part.count, ceil_div(part.inputs, 2), stream, [staged, part] __device__(int output, int pair) {
    const size_t from =
        static_cast<size_t>(part.first_stored - staged.first + output) * staged.width + part.first_input + 2 * pair;
    const size_t to =
        static_cast<size_t>(part.matrix.place_of(part.first_stacked + output)) * (part.matrix.inputs / 2) + pair;
    const float low = staged_value(staged, from);
    const float high = 2 * pair + 1 < part.inputs ? staged_value(staged, from + 1) : 0;
    reinterpret_cast<uint32_t*>(part.matrix.weights)[to] =
        part.matrix.compute_type == DType::f16 ? pack_pair<half>(low, high) : pack_pair<bfloat16>(low, high);
  });
}

void repack_bias(const StagedRows& staged, const Placement& placement, cudaStream_t stream) {
  const Placement part = overlap(staged, placement);
  for_each_cell(part.count, 1, stream, [staged, part] __device__(int output, int) {
    part.matrix.bias[part.matrix.place_of(part.first_stacked + output)] =
        staged_value(staged, part.first_stored - staged.first + output);
  });
}

void repack_awq_weights(const StagedRows& staged, const Placement& placement, cudaStream_t stream) {
  // A cell is one stored column of words and one lane of a quad: 8 outputs by the 8 inputs that this lane holds.
  const int columns = placement.count / kWordOutputs * 4;
  for_each_cell(staged.count / kStepInputs, columns, stream, [staged, placement] __device__(int staged_step, int cell) {
    const int step = (staged.first - placement.first_input) / kStepInputs + staged_step;
    if (step < 0 || step >= placement.inputs / kStepInputs) return;
    const int column = cell / 4;
    const int quad_lane = cell % 4;
    uint32_t stored[8];
    for (int nibble = 0; nibble < 8; ++nibble) {
      const int input = staged_step * kStepInputs + nibble % 4 * 8 + 2 * quad_lane + nibble / 4;
      stored[nibble] = staged_word(staged, input, placement.first_stored / kWordOutputs + column);
    }

    for (int output = 0; output < kWordOutputs; ++output) {
      uint32_t word = 0;
      for (int nibble = 0; nibble < 8; ++nibble) word |= awq_nibble(stored[nibble], output) << (4 * nibble);
      const int place = placement.matrix.place_of(placement.first_stacked + column * kWordOutputs + output);
      step_word(placement.matrix, step, place, quad_lane) = word;
    }
  });
}

void repack_gptq_weights(const StagedRows& staged, const Placement& placement, cudaStream_t stream) {
  constexpr int kStepRows = kStepInputs / kGptqRowInputs;
  // A cell is one output and one lane of a quad, which takes one byte of each of the step's rows.
  const int columns = placement.count * 4;
  for_each_cell(staged.count / kStepRows, columns, stream, [staged, placement] __device__(int staged_step, int cell) {
    const int step = staged.first / kStepRows - placement.first_input / kStepInputs + staged_step;
    if (step < 0 || step >= placement.inputs / kStepInputs) return;
    const int output = cell / 4;
    const int quad_lane = cell % 4;
    uint32_t word = 0;
    for (int row = 0; row < kStepRows; ++row) {
      const uint32_t pair =
          staged_word(staged, staged_step * kStepRows + row, placement.first_stored + output) >> (8 * quad_lane);
      word |= ((pair & 15) | (((pair >> 4) & 15) << 16)) << (4 * row);
    }
    step_word(placement.matrix, step, placement.matrix.place_of(placement.first_stacked + output), quad_lane) = word;
  });
}

void repack_awq_zeros(const StagedRows& staged, const Placement& placement, cudaStream_t stream) {
  repack_groups(staged, placement, 1, stream, [staged] __device__(int row, int output) {
    return 1024.0F + awq_nibble(staged_word(staged, row, output / kWordOutputs), output % kWordOutputs);
  });
}

void repack_gptq_zeros(const StagedRows& staged, const Placement& placement, cudaStream_t stream) {
  const int offset = placement.zero_offset;
  repack_groups(staged, placement, 1, stream, [staged, offset] __device__(int row, int output) {
    return 1024.0F + offset + ((staged_word(staged, row, output / kWordOutputs) >> (4 * (output % kWordOutputs))) & 15);
  });
}

void repack_scales(const StagedRows& staged, const Placement& placement, cudaStream_t stream) {
  repack_groups(staged, placement, 0, stream, [staged] __device__(int row, int output) {
    return staged_value(staged, static_cast<size_t>(row) * staged.width + output);
  });
}

void widen_vector(const StagedRows& staged, float* vector, cudaStream_t stream) {
  for_each_cell(staged.count, 1, stream, [staged, vector] __device__(int index, int) {
    vector[staged.first + index] = staged_value(staged, index);
  });
}

}  // namespace tailrace::cuda
