#include "quantize/cholesky.h"

#include <cmath>

namespace tailrace {
namespace {

/// In double precision on the host: a block is too small to spread over a device.
void factor_block(Workbench& bench, const Panel& block, float damping) {
  const auto size = static_cast<std::size_t>(block.rows);
  std::vector<float> values = bench.read(block);
  std::vector<double> rest(values.begin(), values.end());
  for (std::size_t row = 0; row < size; ++row) {
    double* own = &rest[row * size];
    // No true pivot is below the damping, so only rounding can put one there.
    const double root = std::sqrt(std::max(own[row], 0.0) + damping);
    for (std::size_t column = row; column < size; ++column) {
      own[column] = column == row ? root : own[column] / root;
      values[row * size + column] = values[column * size + row] = static_cast<float>(own[column]);
    }
    for (std::size_t below = row + 1; below < size; ++below) {
      for (std::size_t column = below; column < size; ++column) rest[below * size + column] -= own[below] * own[column];
    }
  }
  bench.write(values, block);
}

}  // namespace

void factor_damped(Workbench& bench, const Panel& square, float damping) {
  for (int first = 0; first < square.rows; first += kBlockRows) {
    const int count = std::min(kBlockRows, square.rows - first);
    const int end = first + count;
    const int later = square.rows - end;
    const Panel block = square.row_span(first, count).column_span(first, count);
    factor_block(bench, block, damping);
    if (later == 0) break;
    const Panel beside = square.row_span(first, count).column_span(end, later);
    bench.run(Substitute{block, beside, false});
    bench.add_gemm({beside, beside, square.row_span(end, later).column_span(end, later), -1, true});
  }
  bench.run(Mirror{square});
}

void solve(Workbench& bench, const Panel& factor, const Panel& values) {
  const int blocks = ceil_div(factor.rows, kBlockRows);
  for (const bool upper : {false, true}) {
    for (int step = 0; step < blocks; ++step) {
      const int first = (upper ? blocks - 1 - step : step) * kBlockRows;
      const int count = std::min(kBlockRows, factor.rows - first);
      const Panel rows = factor.row_span(first, count);
      const Panel solved = values.row_span(first, count);
      bench.run(Substitute{rows.column_span(first, count), solved, upper});
      const int first_open = upper ? 0 : first + count;
      const int open = upper ? first : factor.rows - first_open;
      if (open > 0) {
        bench.add_gemm({rows.column_span(first_open, open), solved, values.row_span(first_open, open), -1});
      }
    }
  }
}

}  // namespace tailrace
