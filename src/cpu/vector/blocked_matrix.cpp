#include "cpu/vector/blocked_matrix.h"

#include <algorithm>
#include <array>

#include "cpu/memory.h"

namespace tailrace::cpu {
namespace {

constexpr int kWordNibbles = 8;
using NibbleSquare = std::array<std::uint32_t, kWordNibbles>;

/// Swaps the off-diagonal halves of every square of side 2 * Half.
template <int Half>
void swap_corners(NibbleSquare& words, std::uint32_t low_halves) {
  for (int first = 0; first < kWordNibbles; first += 2 * Half) {
    for (int row = first; row < first + Half; ++row) {
      const std::uint32_t difference = ((words[row] >> (4 * Half)) ^ words[row + Half]) & low_halves;
      words[row] ^= difference << (4 * Half);
      words[row + Half] ^= difference;
    }
  }
}

void transpose(NibbleSquare& words) {
  swap_corners<4>(words, 0x0000ffff);
  swap_corners<2>(words, 0x00ff00ff);
  swap_corners<1>(words, 0x0f0f0f0f);
}

Encoding encoding_of(DType type) {
  if (type == DType::f32) return Encoding::f32;
  return type == DType::f16 ? Encoding::f16 : Encoding::bf16;
}

}  // namespace

std::size_t BlockedMatrix::resident_bytes() const {
  return is_awq() ? stacked_outputs() * (inputs() / 2 + groups() * sizeof(GroupScale)) : stored_bytes();
}

std::uint32_t* BlockedMatrix::nibbles_of(std::size_t stacked_output) const {
  return reinterpret_cast<std::uint32_t*>(repacked_.get()) + stacked_output * (inputs() / kWordNibbles);
}

GroupScale* BlockedMatrix::scales_of(std::size_t stacked_output) const {
  return reinterpret_cast<GroupScale*>(nibbles_of(stacked_outputs())) + stacked_output * groups();
}

void BlockedMatrix::load(FloatReader& floats, ThreadPool& pool) {
  MappedMatrix::load(floats, pool);
  if (is_awq()) {
    repacked_ = allocate_pages(resident_bytes());
    int first = 0;
    for (const MatrixSlice& slice : slices()) {
      repack(slice, first, pool);
      first += slice.outputs;
    }
  }
  columns_.clear();
  for (int first = 0; first < outputs(); first += columns_.back().block.outputs) {
    Columns columns{first, block_at(first), {}};
    if (gated()) {
      columns.up = block_at(outputs() + first);
      columns.block.outputs = columns.up.outputs = std::min(columns.block.outputs, columns.up.outputs);
    }
    columns_.push_back(columns);
  }
}

void BlockedMatrix::repack(const MatrixSlice& slice, int first_stacked_output, ThreadPool& pool) {
  // One cache line of each stored row.
  constexpr int kTaskOutputs = 128;
  const AwqView awq(slice, source().first_input);
  const int group_size = source().group_size();
  const int group_count = inputs() / group_size;
  const std::size_t row_words = inputs() / kWordNibbles;
  pool.for_each(ceil_div(slice.outputs, kTaskOutputs), [&](int task, int /*thread*/) {
    const int end = std::min(slice.outputs, (task + 1) * kTaskOutputs);
    for (int group = 0; group < group_count; ++group) {
      for (int first = task * kTaskOutputs; first < end; first += kWordNibbles) {
        std::uint32_t* rows = nibbles_of(first_stacked_output + first);
        for (int input = group * group_size; input < (group + 1) * group_size; input += kWordNibbles) {
          NibbleSquare words;
          for (int i = 0; i < kWordNibbles; ++i) words[i] = awq.word(input + i, first);
          transpose(words);
          for (int i = 0; i < kWordNibbles; ++i) rows[i * row_words + input / kWordNibbles] = words[awq_nibble_of(i)];
        }
        for (int output = first; output < first + kWordNibbles; ++output) {
          const float scale = awq.scale(group * group_size, output);
          const auto zero = static_cast<float>(awq.zero(group * group_size, output));
          scales_of(first_stacked_output + output)[group] = {scale, -scale * zero};
        }
      }
    }
  });
}

WeightBlock BlockedMatrix::block_at(int stacked_output) const {
  const auto [index, output] = locate(stacked_output);
  const MatrixSlice& slice = slices()[index];
  WeightBlock block;
  block.outputs = std::min(block_outputs_, slice.outputs - output);
  block.inputs = inputs();
  block.biases = &biases()[stacked_output];
  if (is_awq()) {
    block.encoding = Encoding::nibbles;
    block.group_size = source().group_size();
    block.weights = reinterpret_cast<const std::byte*>(nibbles_of(stacked_output));
    block.row_bytes = inputs() / 2;
    block.scales = scales_of(stacked_output);
  } else {
    block.encoding = encoding_of(slice.stored->weight.type);
    block.weights = dense_row(slice, output, source().first_input);
    block.row_bytes = size_of(slice.stored->weight.type) * slice.stored->inputs;
  }
  return block;
}

}  // namespace tailrace::cpu
