// What the tiled kernels share: the list of tiles.
#pragma once

#include "cuda/linear/kernels.h"
#include "cuda/primitives.cuh"

namespace tailrace::cuda {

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
      : tiling_(tiling),
        row_tiles_(tiling.row_tiles(rows)),
        least_rows_(rows / row_tiles_),
        short_tiles_(row_tiles_ - rows % row_tiles_),
        column_tiles_(ceil_div(matrix.panels(), tiling.panels)),
        chunks_(matrix.chunks()) {}

  __host__ __device__ int most_rows() const { return least_rows_ + (short_tiles_ < row_tiles_ ? 1 : 0); }
  __host__ __device__ int size() const { return row_tiles_ * column_tiles_ * tiling_.splits; }

  /// Rows go in bands, so that the tiles that run together share both weights and inputs in L2.
  __device__ Tile operator[](int index) const {
    constexpr int kBandTiles = 16;
    const int split = index / (row_tiles_ * column_tiles_);
    index %= row_tiles_ * column_tiles_;
    const int band_start = index / (kBandTiles * column_tiles_) * kBandTiles;
    const int band_tiles = min(kBandTiles, row_tiles_ - band_start);
    index -= band_start * column_tiles_;
    const int row_tile = band_start + index % band_tiles;
    return {row_tile * least_rows_ + max(row_tile - short_tiles_, 0),
            least_rows_ + (row_tile >= short_tiles_ ? 1 : 0),
            index / band_tiles * tiling_.panels,
            split,
            split * chunks_ / tiling_.splits,
            (split + 1) * chunks_ / tiling_.splits};
  }

 private:
  Tiling tiling_;
  int row_tiles_;
  int least_rows_;
  int short_tiles_;
  int column_tiles_;
  int chunks_;
};

}  // namespace tailrace::cuda
