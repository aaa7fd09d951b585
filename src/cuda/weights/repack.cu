#include <algorithm>

#include "base/weight_formats.h"
#include "cuda/linear/fp4.cuh"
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

/// The word of one output that one lane of a quad reads in a step. A matrix of 8 bits has twice the steps.
__device__ uint32_t& step_word(const PackedMatrix& matrix, int step, int place, int quad_lane) {
  const int chunk_steps = matrix.value_bytes() / kStepBytes;
  const int lane = place % kPanelOutputs / 4 * 4 + quad_lane;
  std::byte* chunk = matrix.chunk(place / kPanelOutputs, step / chunk_steps);
  return reinterpret_cast<uint32_t*>(chunk + step % chunk_steps * kStepBytes)[lane * 4 + place % 4];
}

/// The word of one group and output: as halves, the scale and then the zero point.
__device__ half* group_entry(const PackedMatrix& matrix, int group, int place) {
  const int chunk_groups = kChunkInputs / matrix.group_size;
  std::byte* groups = matrix.chunk(place / kPanelOutputs, group / chunk_groups) + matrix.value_bytes();
  return reinterpret_cast<half*>(groups + group % chunk_groups * kGroupBytes) + place % kPanelOutputs * 2;
}

__device__ half zero_entry(int zero_point) { return __float2half_rn(1024.0F + zero_point); }

/// A `step_word` of 4-bit weights. `word_of(row)` is the word of the stored inputs 8 * row to 8 * row + 7.
template <typename WordOf>
__device__ uint32_t gather_nibbles(const SliceLayout& layout, int step, int quad_lane, WordOf word_of) {
  const int32_t* order = layout.matrix.input_order;
  uint32_t word = 0;
  for (int nibble = 0; nibble < 8; ++nibble) {
    const int packed = step * kStepInputs + nibble % 4 * 8 + 2 * quad_lane + nibble / 4;
    const int column = order == nullptr ? packed : order[packed];
    if (column < 0) continue;
    const int input = layout.first_input + column;
    word |= ((word_of(input / 8) >> (4 * (input % 8))) & 15) << (4 * nibble);
  }
  return word;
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

/// Calls `write(entry, staged row, column, stored output)` for each `group_entry` that `staged` has a value for. Along
/// the axis of outputs, each of the tensor's elements covers `element_outputs`.
template <typename Write>
void repack_groups(const StagedRows& staged, const SliceLayout& layout, int element_outputs, cudaStream_t stream,
                   Write write) {
  const int groups = layout.matrix.inputs / layout.matrix.group_size;
  for_each_cell(
      groups, layout.count, stream, [staged, layout, element_outputs, write] __device__(int group, int index) {
        const int stored_group = layout.stored_groups != nullptr
                                     ? layout.stored_groups[group]
                                     : (layout.first_input + group * layout.matrix.group_size) / layout.scale_inputs;
        if (stored_group < 0) return;
        const int output = layout.first_stored + index;
        const bool by_outputs = has_output_rows(layout.format);
        const int row = (by_outputs ? output / element_outputs : stored_group) - staged.first;
        if (row < 0 || row >= staged.count) return;
        write(group_entry(layout.matrix, group, layout.matrix.place_of(layout.first_stacked + index)), row,
              by_outputs ? stored_group : output / element_outputs, output);
      });
}

/// The part of a placement that lies in staged rows, where a row is an output.
SliceLayout overlap(const StagedRows& staged, const SliceLayout& layout) {
  const int first = std::max(staged.first, layout.first_stored);
  const int end = std::min(staged.first + staged.count, layout.first_stored + layout.count);
  SliceLayout part = layout;
  part.first_stored = first;
  part.first_stacked += first - layout.first_stored;
  part.count = end - first;
  return part;
}

/// Any packed word may take some of its nibbles from the staged rows, and the others from rows on other streams.
void repack_scattered_gptq(const StagedRows& staged, const SliceLayout& layout, cudaStream_t stream) {
  const int words = layout.matrix.inputs / kStepInputs * 4;
  for_each_cell(words, layout.count, stream, [staged, layout] __device__(int index, int output) {
    const uint32_t word = gather_nibbles(layout, index / 4, index % 4, [&](int stored_row) {
      const int row = stored_row - staged.first;
      return row >= 0 && row < staged.count ? staged_word(staged, row, layout.first_stored + output) : 0U;
    });
    const int place = layout.matrix.place_of(layout.first_stacked + output);
    if (word != 0) atomicOr(&step_word(layout.matrix, index / 4, place, index % 4), word);
  });
}

}  // namespace

void repack_dense(const StagedRows& staged, const SliceLayout& layout, cudaStream_t stream) {
  const SliceLayout part = overlap(staged, layout);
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

void repack_bias(const StagedRows& staged, const SliceLayout& layout, cudaStream_t stream) {
  const SliceLayout part = overlap(staged, layout);
  for_each_cell(part.count, 1, stream, [staged, part] __device__(int output, int) {
    part.matrix.bias[part.matrix.place_of(part.first_stacked + output)] =
        staged_value(staged, part.first_stored - staged.first + output);
  });
}

void repack_awq_weights(const StagedRows& staged, const SliceLayout& layout, cudaStream_t stream) {
  // A cell is one stored column of words and one lane of a quad: 8 outputs by the 8 inputs that this lane holds.
  const int columns = layout.count / kWordOutputs * 4;
  for_each_cell(staged.count / kStepInputs, columns, stream, [staged, layout] __device__(int staged_step, int cell) {
    const int step = (staged.first - layout.first_input) / kStepInputs + staged_step;
    if (step < 0 || step >= layout.inputs / kStepInputs) return;
    const int column = cell / 4;
    const int quad_lane = cell % 4;
    uint32_t stored[8];
    for (int nibble = 0; nibble < 8; ++nibble) {
      const int input = staged_step * kStepInputs + nibble % 4 * 8 + 2 * quad_lane + nibble / 4;
      stored[nibble] = staged_word(staged, input, layout.first_stored / kWordOutputs + column);
    }

    for (int output = 0; output < kWordOutputs; ++output) {
      uint32_t word = 0;
      for (int nibble = 0; nibble < 8; ++nibble) word |= awq_nibble(stored[nibble], output) << (4 * nibble);
      const int place = layout.matrix.place_of(layout.first_stacked + column * kWordOutputs + output);
      step_word(layout.matrix, step, place, quad_lane) = word;
    }
  });
}

void repack_gptq_weights(const StagedRows& staged, const SliceLayout& layout, cudaStream_t stream) {
  if (layout.matrix.input_order != nullptr) return repack_scattered_gptq(staged, layout, stream);
  constexpr int kStepRows = kStepInputs / kGptqRowInputs;
  // A cell is one output and one lane of a quad, which takes one byte of each of the step's rows.
  const int columns = layout.count * 4;
  for_each_cell(staged.count / kStepRows, columns, stream, [staged, layout] __device__(int staged_step, int cell) {
    const int step = staged.first / kStepRows - layout.first_input / kStepInputs + staged_step;
    if (step < 0 || step >= layout.inputs / kStepInputs) return;
    const int output = cell / 4;
    const int quad_lane = cell % 4;
    uint32_t word = 0;
    for (int row = 0; row < kStepRows; ++row) {
      const uint32_t pair =
          staged_word(staged, staged_step * kStepRows + row, layout.first_stored + output) >> (8 * quad_lane);
      word |= ((pair & 15) | (((pair >> 4) & 15) << 16)) << (4 * row);
    }
    step_word(layout.matrix, step, layout.matrix.place_of(layout.first_stacked + output), quad_lane) = word;
  });
}

void repack_int4_weights(const StagedRows& staged, const SliceLayout& layout, cudaStream_t stream) {
  const SliceLayout part = overlap(staged, layout);
  for_each_cell(
      part.count, part.matrix.inputs / kStepInputs * 4, stream, [staged, part] __device__(int output, int index) {
        const int row = part.first_stored - staged.first + output;
        step_word(part.matrix, index / 4, part.matrix.place_of(part.first_stacked + output), index % 4) =
            gather_nibbles(part, index / 4, index % 4, [&](int column) { return staged_word(staged, row, column); });
      });
}

void repack_byte_weights(const StagedRows& staged, const SliceLayout& layout, cudaStream_t stream) {
  constexpr int kByteStepInputs = kStepInputs / 2;
  const SliceLayout part = overlap(staged, layout);
  for_each_cell(part.count, part.inputs / 4, stream, [staged, part] __device__(int output, int index) {
    const size_t row = part.first_stored - staged.first + output;
    const int step = index / 4;
    const int quad_lane = index % 4;
    const auto* pairs =
        reinterpret_cast<const uint16_t*>(staged.data + row * staged.width + part.first_input + step * kByteStepInputs);
    step_word(part.matrix, step, part.matrix.place_of(part.first_stacked + output), quad_lane) =
        __byte_perm(pairs[quad_lane], pairs[4 + quad_lane], 0x1504);
  });
}

void repack_fp4_weights(const StagedRows& staged, const SliceLayout& layout, cudaStream_t stream) {
  const SliceLayout part = overlap(staged, layout);
  for_each_cell(part.count, part.inputs / 8, stream, [staged, part] __device__(int output, int index) {
    const size_t row = part.first_stored - staged.first + output;
    const std::byte* step = staged.data + row * staged.width + (part.first_input + index / 4 * kStepInputs) / 2;
    uint32_t word = 0;
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      const auto codes = static_cast<uint32_t>(step[4 * pair + index % 4]);
      word |= part.matrix.compute_type == DType::f16 ? Fp4Bits<half>::place_pair(codes, pair)
                                                     : Fp4Bits<bfloat16>::place_pair(codes, pair);
    }
    step_word(part.matrix, index / 4, part.matrix.place_of(part.first_stacked + output), index % 4) = word;
  });
}

void repack_fp4_scales(const StagedRows& staged, const SliceLayout& layout, cudaStream_t stream) {
  const SliceLayout part = overlap(staged, layout);
  // A warp takes an output.
  for_each_cell(part.count, kWarpLanes, stream, [staged, part] __device__(int output, int lane) {
    const PackedMatrix& matrix = part.matrix;
    const size_t row = part.first_stored - staged.first + output;
    const std::byte* stored = staged.data + row * staged.width + part.first_input / matrix.group_size;
    const int groups = part.inputs / matrix.group_size;
    const auto bits_of = [&](int group) {
      return group < groups ? __float_as_uint(fp4_scale(part.format, stored[group])) : 0U;
    };
    uint32_t largest = 0;
    for (int group = lane; group < groups; group += kWarpLanes) largest = max(largest, bits_of(group));
    largest = warp_max(largest);
    const int place = matrix.place_of(part.first_stacked + output);
    if (lane == 0) matrix.output_scales[place] = Fp4Bits<half>::output_scale(largest) * part.global_scale;

    const int step_groups = kStepInputs / matrix.group_size;
    for (int index = lane; index < matrix.chunks() * step_groups; index += kWarpLanes) {
      const int chunk = index / step_groups;
      uint32_t word = 0;
      for (int step = 0; step < kChunkSteps; ++step) {
        const uint32_t scale = bits_of((chunk * kChunkSteps + step) * step_groups + index % step_groups);
        word |= matrix.compute_type == DType::f16 ? Fp4Bits<half>::place_scale(scale, largest, step)
                                                  : Fp4Bits<bfloat16>::place_scale(scale, largest, step);
      }
      std::byte* words = matrix.chunk(place / kPanelOutputs, chunk) + kChunkNibbleBytes;
      reinterpret_cast<uint32_t*>(words + index % step_groups * kGroupBytes)[place % kPanelOutputs] = word;
    }
  });
}

void repack_zeros(const StagedRows& staged, const SliceLayout& layout, cudaStream_t stream) {
  const uint32_t offset = 0x11111111U * layout.zero_offset;
  const bool is_awq = layout.format == WeightFormat::awq;
  repack_groups(staged, layout, kWordOutputs, stream,
                [staged, offset, is_awq] __device__(half * entry, int row, int column, int output) {
                  const uint32_t word = staged_word(staged, row, column) + offset;
                  const int index = output % kWordOutputs;
                  entry[1] = zero_entry(is_awq ? awq_nibble(word, index) : (word >> (4 * index)) & 15);
                });
}

void repack_scales(const StagedRows& staged, const SliceLayout& layout, cudaStream_t stream) {
  const bool has_bytes = layout.matrix.has_bytes();
  const bool is_symmetric = layout.is_symmetric;
  repack_groups(staged, layout, layout.scale_outputs, stream,
                [staged, has_bytes, is_symmetric] __device__(half * entry, int row, int column, int) {
                  const float scale = staged_value(staged, static_cast<size_t>(row) * staged.width + column);
                  if (has_bytes) {
                    *reinterpret_cast<float*>(entry) = scale;
                    return;
                  }
                  entry[0] = __float2half_rn(scale);
                  if (is_symmetric) entry[1] = zero_entry(8);
                });
}

void widen_vector(const StagedRows& staged, float* vector, cudaStream_t stream) {
  for_each_cell(staged.count, 1, stream, [staged, vector] __device__(int index, int) {
    vector[staged.first + index] = staged_value(staged, index);
  });
}

}  // namespace tailrace::cuda
