#pragma once

#include <cstring>

#include "cpu/algebra.h"

namespace tailrace::cpu {

/// The algebra on `Value`, one of the compiler's vectors of floats. A GEMM keeps 6 rows of `kVectors` vectors in
/// registers.
template <typename Value, int kVectors>
class VectorAlgebra {
 public:
  static constexpr AlgebraKernels kernels() { return {add_tile, run_cells}; }

 private:
  static constexpr int kLanes = sizeof(Value) / sizeof(float);
  static constexpr int kRows = 6;
  static constexpr int kColumns = kLanes * kVectors;
  /// So many rows of `kColumns` stay in the first-level cache.
  static constexpr int kDepth = 128;
  static_assert(kGemmTile % kRows == 0 && kGemmTile % kColumns == 0);

  /// Copies `panel` as strips of `kWidth` columns, the last of them padded with zeros.
  template <int kWidth>
  static void pack(const Panel& panel, int first_row, int depth, float* strips) {
    for (int row = 0; row < depth; ++row) {
      for (int column = 0; column < panel.columns; column += kWidth) {
        float* to = strips + (std::ptrdiff_t{column} * kDepth + std::ptrdiff_t{row} * kWidth);
        const float* from = panel.at(first_row + row, column);
        if (column + kWidth <= panel.columns) {
          std::memcpy(to, from, kWidth * sizeof(float));
        } else {
          for (int index = 0; index < kWidth; ++index) to[index] = column + index < panel.columns ? from[index] : 0;
        }
      }
    }
  }

  static void multiply_strips(const float* left, const float* right, int depth, float* tile_sums) {
    Value sums[kRows][kVectors] = {};
    for (int step = 0; step < depth; ++step, left += kRows, right += kColumns) {
#pragma GCC unroll 6
      for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
        for (std::ptrdiff_t vector = 0; vector < kVectors; ++vector) {
          sums[row][vector] += left[row] * lanes::load<Value>(right + vector * kLanes);
        }
      }
    }
#pragma GCC unroll 6
    for (std::ptrdiff_t row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
      for (std::ptrdiff_t vector = 0; vector < kVectors; ++vector) {
        float* to = tile_sums + row * kGemmTile + vector * kLanes;
        lanes::store(to, lanes::load<Value>(to) + sums[row][vector]);
      }
    }
  }

  static void add_tile(const PanelGemm& tile) {
    alignas(64) float left[kGemmTile * kDepth];
    alignas(64) float right[kGemmTile * kDepth];
    alignas(64) float sums[kGemmTile][kGemmTile] = {};
    for (int first = 0; first < tile.left.rows; first += kDepth) {
      const int depth = tile.left.rows - first < kDepth ? tile.left.rows - first : kDepth;
      pack<kRows>(tile.left, first, depth, left);
      pack<kColumns>(tile.right, first, depth, right);
      for (std::ptrdiff_t column = 0; column < tile.sums.columns; column += kColumns) {
        // In a tile on the diagonal, the rows past these columns are not wanted.
        for (std::ptrdiff_t row = 0; row < tile.sums.rows && (!tile.upper_only || row < column + kColumns);
             row += kRows) {
          multiply_strips(left + row * kDepth, right + column * kDepth, depth, &sums[row][column]);
        }
      }
    }
    for (int row = 0; row < tile.sums.rows; ++row) {
      float* to = tile.sums.at(row, 0);
      for (int column = 0; column < tile.sums.columns; ++column) to[column] += tile.factor * sums[row][column];
    }
  }

  static void run_cells(const ColumnJob& any, const JobCells& cells) {
    std::visit(
        [cells](const auto job) {
          for (int part = cells.first_part; part < cells.end_part; ++part) {
            int column = cells.first_column;
            if constexpr (!requires { job.run(part, column); }) {
              for (; column + kLanes <= cells.end_column; column += kLanes) job.template run<Value>(part, column);
            }
            for (; column < cells.end_column; ++column) run_cell(job, part, column);
          }
        },
        any);
  }
};

}  // namespace tailrace::cpu
