#pragma once

#include "cpu/vector/blocked_matrix.h"

namespace tailrace::cpu {

/// A GEMM's rows in 8 bits, for a matrix's nibbles: chunk after chunk, each in tiles of nearly equal height.
class RoundedRows {
 public:
  /// `memory` holds `floats()`.
  RoundedRows(const Kernels& kernels, const BlockedMatrix& matrix, int rows, float* memory);

  std::size_t floats() const {
    return row_bytes_ * rows_ * ceil_div(matrix_.nibble_inputs(), kChunkInputs) / sizeof(float);
  }
  int tiles() const { return tiles_; }
  int first_row(int tile) const { return tile * rows_ / tiles_; }
  int height(int tile) const { return first_row(tile + 1) - first_row(tile); }

  /// Takes in row `index` of a tile.
  void round(const float* row, int tile, int index) const;
  /// Writes [count, rows, block_outputs] sums for `count` blocks, and meanwhile fetches those that follow, short of
  /// `fetch_end`.
  void multiply(int first_block, int count, int fetch_end, float* sums) const;

 private:
  RoundedRow place_of(int first_input, int tile, int index) const;

  const Kernels& kernels_;
  const BlockedMatrix& matrix_;
  std::byte* memory_;
  int rows_;
  int tiles_;
  /// Of a chunk.
  std::size_t groups_;
  std::size_t row_bytes_;
};

}  // namespace tailrace::cpu
