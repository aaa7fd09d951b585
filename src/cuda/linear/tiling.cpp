#include "cuda/linear/tiling.h"

#include <algorithm>
#include <limits>

namespace tailrace::cuda {
namespace {

constexpr int kMaxSplits = 16;

/// Microseconds on an H100. Other cards are slower throughout, which changes the ranking little.
double estimate_time(const CardLimits& limits, const PackedMatrix& matrix, int rows, const Tiling& tiling) {
  const int tiles = ceil_div(rows, tiling.rows) * ceil_div(matrix.panels(), tiling.panels) * tiling.splits;
  // For 8 panels on one multiprocessor: unpacking, then multiplying. Half as many leave it partly idle.
  const double full_chunk = limits.hopper ? 0.28 + 0.0089 * tiling.rows : 0.45 + 0.0185 * tiling.rows;
  const double read_chunk = 0.6;
  const double chunk_time = std::max(read_chunk, full_chunk * (tiling.panels * tiling.sharers() == 8 ? 1 : 0.6));
  const double store_tile = 1.5 + 0.002 * tiling.rows * tiling.panels;
  const double tile_time = ceil_div(matrix.chunks(), tiling.splits) * chunk_time + store_tile;
  const double sums_bytes = 4.0 * tiling.splits * rows * matrix.padded_outputs();
  const double finish_time = tiling.splits == 1 ? 0 : 2 + sums_bytes / 3e6;
  return ceil_div(tiles, limits.multiprocessors * tiling.sharers()) * tile_time + finish_time;
}

}  // namespace

Tiling choose_tiling(const CardLimits& limits, const PackedMatrix& matrix, int rows) {
  const std::size_t sums_bytes = sizeof(float) * rows * matrix.padded_outputs();
  const int most_splits =
      std::clamp(static_cast<int>(kSplitSumsBytes / sums_bytes), 1, std::min(kMaxSplits, matrix.chunks()));
  Tiling best;
  double best_time = std::numeric_limits<double>::infinity();
  for (const int tile_rows : {128, 96, 64, 32, 16}) {
    if (tile_rows == 96 && !limits.hopper) continue;
    if (tile_rows > 16 && tile_rows >= 2 * rows) continue;
    for (const int panels : {8, 4}) {
      if (panels > Tiling::most_panels(tile_rows)) continue;
      for (Tiling tiling{tile_rows, panels, 1}; tiling.splits <= most_splits; ++tiling.splits) {
        if (2 * tiling.stage_bytes(matrix) > limits.block_shared_bytes) break;
        const double time = estimate_time(limits, matrix, rows, tiling);
        if (time < best_time) {
          best_time = time;
          best = tiling;
        }
      }
    }
  }
  return best;
}

}  // namespace tailrace::cuda
