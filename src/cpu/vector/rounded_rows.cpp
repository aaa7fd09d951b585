#include "cpu/vector/rounded_rows.h"

#include <algorithm>

namespace tailrace::cpu {

RoundedRows::RoundedRows(const Kernels& kernels, const BlockedMatrix& matrix, int rows, float* memory)
    : kernels_(kernels),
      matrix_(matrix),
      memory_(reinterpret_cast<std::byte*>(memory)),
      rows_(rows),
      tiles_(ceil_div(rows, kernels.nibble_rows)),
      groups_(kChunkInputs / matrix.nibble_layout().group_size),
      row_bytes_(round_up(kChunkInputs + groups_ * sizeof(RowFactors) + sizeof(Spikes), kLineBytes)) {}

RoundedRow RoundedRows::place_of(int first_input, int tile, int index) const {
  const int rows = height(tile);
  std::byte* units = memory_ + (first_input / kChunkInputs * rows_ + first_row(tile)) * row_bytes_;
  auto* factors = reinterpret_cast<RowFactors*>(units + std::ptrdiff_t{kChunkInputs} * rows);
  auto* spikes = reinterpret_cast<Spikes*>(factors + groups_ * rows);
  return {units + index * kUnitBytes, factors + index, spikes + index, rows};
}

void RoundedRows::round(const float* row, int tile, int index) const {
  const float threshold = kernels_.spike_threshold(row, matrix_.nibble_inputs());
  for (int first = 0; first < matrix_.nibble_inputs(); first += kChunkInputs) {
    kernels_.round_to_bytes(row + first, std::min(kChunkInputs, matrix_.nibble_inputs() - first),
                            matrix_.nibble_layout().group_size, threshold, place_of(first, tile, index));
  }
}

void RoundedRows::multiply(int first_block, int count, int fetch_end, float* sums) const {
  // Far enough to hide memory's latency.
  constexpr std::size_t kStreamLead = 4096;
  const NibbleLayout& layout = matrix_.nibble_layout();
  const std::size_t unit_fetch = ceil_div(layout.group_bytes() * kUnitBytes / layout.group_size, tiles_);
  const auto multiply_tile = layout.fp4 ? kernels_.multiply_fp4 : kernels_.multiply_nibbles;
  for (int first = 0; first < matrix_.nibble_inputs(); first += kChunkInputs) {
    const int inputs = std::min(kChunkInputs, matrix_.nibble_inputs() - first);
    const std::size_t offset = layout.bytes(first);
    const std::size_t bytes = layout.bytes(inputs);
    // The tiles take turns to fetch what each block's place will hold next.
    const auto upcoming_for = [&](int block) {
      const std::byte* weights = matrix_.nibbles(block) + offset;
      if (tiles_ == 1) return weights + kStreamLead;
      if (first + inputs < matrix_.nibble_inputs()) return weights + bytes;
      return block + count < fetch_end ? matrix_.nibbles(block + count) : weights;
    };
    for (int tile = 0; tile < tiles_; ++tile) {
      const RoundedRow given = place_of(first, tile, 0);
      for (int index = 0; index < count; ++index) {
        multiply_tile({.rows = given.tile_rows,
                       .inputs = inputs,
                       .group_size = layout.group_size,
                       .units = given.units,
                       .factors = given.factors,
                       .spikes = given.spikes,
                       .weights = matrix_.nibbles(first_block + index) + offset,
                       .upcoming = upcoming_for(first_block + index) + tile * unit_fetch * (inputs / kUnitBytes),
                       .unit_fetch = unit_fetch,
                       .sums = sums + std::ptrdiff_t{index * rows_ + first_row(tile)} * kernels_.block_outputs(),
                       .is_first = first == 0,
                       .global_scale = matrix_.blocks()[first_block + index].global_scale});
      }
    }
  }
}

}  // namespace tailrace::cpu
