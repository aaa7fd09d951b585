// What the tiled kernels share: the list of tiles.
#pragma once

#include <bit>

#include "cuda/linear/kernels.h"
#include "cuda/primitives.cuh"

namespace tailrace::cuda {

/// Divides by a product and a shift. A division by a variable takes over a hundred cycles, and a block has a dozen to
/// do before its first load.
class Divisor {
 public:
  explicit Divisor(int value)
      : value_(value),
        shift_(31 + static_cast<int>(std::bit_width(static_cast<unsigned>(value - 1)))),
        factor_(static_cast<uint32_t>(((uint64_t{1} << shift_) + value - 1) / value)) {}

  __host__ __device__ int value() const { return value_; }
  /// Exact for any `number` that is not negative.
  friend __host__ __device__ int operator/(int number, const Divisor& by) {
    return static_cast<int>(uint64_t{static_cast<uint32_t>(number)} * by.factor_ >> by.shift_);
  }

 private:
  int value_;
  int shift_;
  uint32_t factor_;
};

struct Tile {
  int first_row;
  int rows;
  int first_panel;
  int split;
  int first_chunk;
  int end_chunk;
};

/// Rows are shared evenly, and the longer tiles come last. So `most_rows` from any tile's start stay inside the input.
class TileList {
 public:
  TileList(const Tiling& tiling, const PackedMatrix& matrix, int rows)
      : row_tiles_(tiling.row_tiles(rows)),
        least_rows_(rows / row_tiles_),
        short_tiles_(row_tiles_ - rows % row_tiles_),
        panels_(tiling.panels),
        chunks_(matrix.chunks()),
        splits_(tiling.splits),
        tiles_a_split_(tiling.tiles(matrix, rows) / tiling.splits),
        tiles_a_band_(kBandRowTiles * ceil_div(matrix.panels(), tiling.panels)),
        last_band_row_tiles_((row_tiles_ - 1) % kBandRowTiles + 1) {}

  __host__ __device__ int most_rows() const { return least_rows_ + (short_tiles_ < row_tiles_ ? 1 : 0); }
  __host__ __device__ int size() const { return tiles_a_split_.value() * splits_.value(); }

  /// Rows go in bands, so that the tiles that run together share both weights and inputs in L2.
  __device__ Tile operator[](int index) const {
    const int split = index / tiles_a_split_;
    index -= split * tiles_a_split_.value();
    const int band = index / tiles_a_band_;
    index -= band * tiles_a_band_.value();
    const bool is_last = (band + 1) * kBandRowTiles >= row_tiles_;
    const int column_tile = is_last ? index / last_band_row_tiles_ : index / kBandRowTiles;
    const int row_tile =
        band * kBandRowTiles + index - column_tile * (is_last ? last_band_row_tiles_.value() : kBandRowTiles);
    return {row_tile * least_rows_ + max(row_tile - short_tiles_, 0),
            least_rows_ + (row_tile >= short_tiles_ ? 1 : 0),
            column_tile * panels_,
            split,
            split * chunks_ / splits_,
            (split + 1) * chunks_ / splits_};
  }

 private:
  static constexpr int kBandRowTiles = 16;

  int row_tiles_;
  int least_rows_;
  int short_tiles_;
  int panels_;
  int chunks_;
  Divisor splits_;
  Divisor tiles_a_split_;
  Divisor tiles_a_band_;
  Divisor last_band_row_tiles_;
};

}  // namespace tailrace::cuda
