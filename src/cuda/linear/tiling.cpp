#include "cuda/linear/tiling.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace tailrace::cuda {
namespace {

constexpr int kMaxSplits = 16;

bool has_kernel(const GpuLimits& limits, const PackedMatrix& matrix, const Tiling& tiling) {
  if (2 * tiling.stage_bytes(matrix) > limits.block_shared_bytes) return false;
  if (!matrix.quantized() && tiling.panels != Tiling::kDensePanels) return false;
  if (!Tiling::is_common(tiling.rows) && !(limits.hopper && matrix.is_int4())) return false;
  if (limits.hopper) return tiling.panels <= Tiling::most_panels(tiling.rows);
  return tiling.panels == Tiling::sm80_panels(tiling.rows) && tiling.rows != 96 &&
         (matrix.quantized() || tiling.rows == 64);
}

/// Short tiles run best as two narrow blocks to a multiprocessor.
int sharers_of(const GpuLimits& limits, const PackedMatrix& matrix, const Tiling& tiling) {
  const bool is_short = tiling.panels == 4 && tiling.rows <= 64;
  const int least_stages = limits.hopper ? 3 : 2;
  return is_short && least_stages * tiling.stage_bytes(matrix) < limits.shared_bytes_each(2) ? 2 : 1;
}

/// Microseconds on an H100. Other GPUs are slower throughout, which changes the ranking little.
double estimate_time(const GpuLimits& limits, const PackedMatrix& matrix, int rows, const Tiling& tiling) {
  const int tiles = tiling.tiles(matrix, rows);
  // For 8 panels on one multiprocessor: unpacking, then multiplying. Half as many leave it partly idle.
  const double full_chunk = limits.hopper ? 0.28 + 0.0089 * tiling.rows : 0.45 + 0.0185 * tiling.rows;
  const int panels_together = tiling.panels * tiling.sharers;
  const double read_chunk = std::max(0.6, panels_together * Tiling::chunk_bytes(matrix) / 30e3);
  const double chunk_time = std::max(read_chunk, full_chunk * (panels_together == 8 ? 1 : 0.6));
  const double store_tile = 1.5 + 0.002 * tiling.rows * tiling.panels;
  const double tile_time = ceil_div(matrix.chunks(), tiling.splits) * chunk_time + store_tile;
  const double read_time = static_cast<double>(matrix.weight_bytes()) / 22e3 / limits.multiprocessors;
  if (tiling.stream_k) {
    const double tiles_each = 1.0 * tiles / (limits.multiprocessors * tiling.sharers);
    const double hand_on_time = 4 + 0.02 * tiling.rows * std::ceil(1 / tiles_each);
    return std::max(read_time, 1.02 * tiles_each * tile_time) + hand_on_time;
  }
  const double sums_bytes = 4.0 * tiling.splits * rows * matrix.padded_outputs();
  const double finish_time = tiling.splits == 1 ? 0 : 2 + sums_bytes / 3e6;
  return std::max(read_time, ceil_div(tiles, limits.multiprocessors * tiling.sharers) * tile_time) + finish_time;
}

/// Whether a dense GEMM has so many inputs that storing its sums is a small part of it.
bool is_long(const Rows& input) { return input.row_bytes() >= 8192; }

int paired_waves(const GpuLimits& limits, int tiles) { return ceil_div(tiles, limits.multiprocessors / 2 * 2); }

}  // namespace

Tiling choose_tiling(const GpuLimits& limits, const PackedMatrix& matrix, int rows, int splits, bool may_stream) {
  const std::size_t sums_bytes = sizeof(float) * rows * matrix.padded_outputs();
  const int fitting_splits = std::clamp(static_cast<int>(kSplitSumsBytes / sums_bytes), 1, kMaxSplits);
  const int most_splits = splits > 0 ? splits : std::min(fitting_splits, matrix.chunks());
  Tiling best;
  double best_time = std::numeric_limits<double>::infinity();
  const auto consider = [&](const Tiling& tiling) {
    // Of two that are both bound by memory, the one with fewer rows of tiles reads the weights fewer times.
    const double time =
        estimate_time(limits, matrix, rows, tiling) * (1 + 1e-4 * std::min(ceil_div(rows, tiling.rows), 16));
    if (time < best_time) {
      best_time = time;
      best = tiling;
    }
  };
  for (int tile_rows = Tiling::kRowStep; tile_rows <= Tiling::kMostRows; tile_rows += Tiling::kRowStep) {
    if (best.rows > 0 && tile_rows >= 2 * rows) break;
    for (const int panels : {4, 8}) {
      Tiling tiling{tile_rows, panels, std::max(splits, 1)};
      if (!has_kernel(limits, matrix, tiling)) continue;
      tiling.sharers = sharers_of(limits, matrix, tiling);
      Tiling streamed = tiling;
      streamed.stream_k = true;
      for (; tiling.splits <= most_splits; ++tiling.splits) consider(tiling);
      if (may_stream && splits == 0 && Tiling::may_stream(tile_rows)) consider(streamed);
    }
  }
  best.scales_sums = limits.hopper && matrix.is_int4() && best.rows == Tiling::kRowStep && splits == 0;
  return best;
}

Tiling choose_dense_tiling(const GpuLimits& limits, const PackedMatrix& matrix, const Rows& input,
                           const Epilogue& epilogue) {
  // Nothing hides the stores of a wide tile, so they must be a small part of it.
  const bool may_be_wide = is_long(input) && !epilogue.accumulate && epilogue.activation == Activation::none;
  // Fetching a tile's weights costs as much as this many rows, and a wide tile saves a twentieth by reading less.
  constexpr int kWeightsInRows = 36;
  Tiling best;
  double best_time = std::numeric_limits<double>::infinity();
  for (int panels = Tiling::kDensePanels; panels <= (may_be_wide ? 2 : 1) * Tiling::kDensePanels; panels *= 2) {
    for (int rows = Tiling::kLeastPairedRows; rows <= Tiling::kMostRows; rows += Tiling::kRowStep) {
      const Tiling tiling{.rows = rows, .panels = panels, .paired = true};
      const int waves = paired_waves(limits, tiling.tiles(matrix, input.count));
      const double time = waves * (rows + kWeightsInRows) * (panels == Tiling::kDensePanels ? 1 : 1.9);
      if (time < best_time) {
        best_time = time;
        best = tiling;
      }
    }
  }
  return best;
}

Tiling choose_w8a8_tiling(const GpuLimits& limits, const PackedMatrix& matrix, int rows) {
  const std::size_t sums_bytes = sizeof(float) * rows * matrix.padded_outputs();
  const int most_splits = std::clamp(static_cast<int>(kSplitSumsBytes / sums_bytes), 1, std::min(matrix.chunks(), 8));
  // Microseconds on an H100.
  const auto time_of = [&](const Tiling& tiling) {
    const double tile_time =
        ceil_div(matrix.chunks(), tiling.splits) * (0.14 + 0.0056 * tiling.rows) + 0.025 * tiling.rows;
    const double finish_time = tiling.splits == 1 ? 0 : 4 + static_cast<double>(tiling.splits * sums_bytes) / 2e6;
    return paired_waves(limits, tiling.tiles(matrix, rows)) * tile_time + finish_time;
  };
  Tiling best{.rows = Tiling::kLeastPairedRows, .panels = Tiling::kW8A8Panels, .paired = true};
  for (Tiling tiling = best; tiling.rows <= Tiling::kMostRows; tiling.rows += Tiling::kRowStep) {
    for (tiling.splits = 1; tiling.splits <= most_splits; ++tiling.splits) {
      if (time_of(tiling) < time_of(best)) best = tiling;
    }
  }
  return best;
}

bool dense_fills_gpu(const GpuLimits& limits, const PackedMatrix& matrix, const Rows& input, const Tiling& tiling) {
  // Up to here the time goes to reading the weights, which does not need every multiprocessor.
  constexpr int kMemoryBoundRows = 192;
  const int tiles = tiling.tiles(matrix, input.count);
  const int waves = paired_waves(limits, tiles);
  if (waves == 1) return 2 * tiles >= limits.multiprocessors;
  if (input.count <= kMemoryBoundRows || !is_long(input) || input.type == DType::f8_e4m3) return true;
  const double room = 1.0 * waves * limits.multiprocessors * tiling.rows * tiling.panels;
  return 1.0 * input.count * matrix.panels() >= 0.85 * room;
}

// Split-K slows large batches a little, and speeds up small ones much only if the matrix is long and narrow. Many rows
// of a dense matrix go to a kernel that cannot split.
int invariant_splits(const PackedMatrix& matrix) {
  if (!matrix.quantized() || matrix.inputs < 2 * matrix.outputs) return 1;
  return std::clamp(matrix.chunks() / 16, 1, 4);
}

}  // namespace tailrace::cuda
