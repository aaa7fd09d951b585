#include "cpu/algebra.h"

#include <algorithm>

#include "cpu/algebra_kernels.h"

namespace tailrace::cpu {
namespace {

void add_plain_tile(const PanelGemm& tile) {
  for (int row = 0; row < tile.sums.rows; ++row) {
    float sums[kGemmTile] = {};
    for (int step = 0; step < tile.left.rows; ++step) {
      const float left = *tile.left.at(step, row);
      for (int column = 0; column < tile.sums.columns; ++column) sums[column] += left * *tile.right.at(step, column);
    }
    for (int column = 0; column < tile.sums.columns; ++column) *tile.sums.at(row, column) += tile.factor * sums[column];
  }
}

void run_plain_cells(const ColumnJob& any, const JobCells& cells) {
  std::visit(
      [&](const auto& job) {
        for (int part = cells.first_part; part < cells.end_part; ++part) {
          for (int column = cells.first_column; column < cells.end_column; ++column) run_cell(job, part, column);
        }
      },
      any);
}

AlgebraKernels kernels_for(const std::string& kernel_path) {
#ifdef __x86_64__
  if (kernel_path == "avx512") return kAvx512Algebra;
  if (kernel_path == "avx2") return kAvx2Algebra;
#else
  if (kernel_path == "neon") return VectorAlgebra<float __attribute__((vector_size(16))), 4>::kernels();
#endif
  return {add_plain_tile, run_plain_cells};
}

class HostAlgebra final : public Algebra {
 public:
  HostAlgebra(const AlgebraKernels& kernels, ThreadPool& pool) : kernels_(kernels), pool_(pool) {}

  void add_gemm(const PanelGemm& gemm) override {
    const Panel& sums = gemm.sums;
    const int across = ceil_div(sums.columns, kGemmTile);
    pool_.for_each(ceil_div(sums.rows, kGemmTile) * across, [&](int task, int /*thread*/) {
      const int row = task / across * kGemmTile;
      const int column = task % across * kGemmTile;
      if (gemm.upper_only && column < row) return;
      const int rows = std::min(kGemmTile, sums.rows - row);
      const int columns = std::min(kGemmTile, sums.columns - column);
      kernels_.add_tile({gemm.left.column_span(row, rows), gemm.right.column_span(column, columns),
                         sums.row_span(row, rows).column_span(column, columns), gemm.factor,
                         gemm.upper_only && column == row});
    });
  }

  void run(const ColumnJob& job) override {
    constexpr int kTaskParts = 32;
    constexpr int kTaskColumns = 128;
    const JobExtent extent = std::visit([](const auto& typed) { return typed.extent(); }, job);
    const int across = ceil_div(extent.columns, kTaskColumns);
    pool_.for_each(ceil_div(extent.parts, kTaskParts) * across, [&](int task, int /*thread*/) {
      const int part = task / across * kTaskParts;
      const int column = task % across * kTaskColumns;
      kernels_.run_cells(job, {part, std::min(part + kTaskParts, extent.parts), column,
                               std::min(column + kTaskColumns, extent.columns)});
    });
  }

 private:
  AlgebraKernels kernels_;
  ThreadPool& pool_;
};

}  // namespace

std::unique_ptr<Algebra> create_algebra(const std::string& kernel_path, ThreadPool& pool) {
  return std::make_unique<HostAlgebra>(kernels_for(kernel_path), pool);
}

}  // namespace tailrace::cpu
