// The sizes of wide attention's kernels, and their scratch memory.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/sizes/limits.h"
#include "device/common/arena.h"
#include "device/needs.h"

namespace tailrace::cuda {

/// The dimensions of a value, and the further ones of a latent's key, which rotate.
inline constexpr int kWideValues = 512;
inline constexpr int kLatentRope = 64;
/// The most queries of a block.
inline constexpr int kWideQueries = 64;
/// Keys are split among blocks in runs of so many.
inline constexpr int kWideRunKeys = 32;

/// Where a query's partial results are. It has none if its keys are in one part.
struct WideSplit {
  std::int32_t first;
  std::int32_t rest;
  std::int32_t parts;

  TAILRACE_HOST_DEVICE int row_of(int part) const { return part == 0 ? first : rest + part * kWideQueries; }
};

struct WideScratch {
  /// An unnormalised output, then its largest score and its sum of weights.
  static constexpr int kPartialFloats = kWideValues + 8;

  /// kWideQueries rows for each multiprocessor: twice for decoding, and then once for prompts.
  float* partials = nullptr;
  /// [rows, query heads].
  WideSplit* splits = nullptr;

  TAILRACE_HOST_DEVICE float* partial(int row) const { return partials + std::ptrdiff_t{row} * kPartialFloats; }
};

/// Throws CheckpointError for layers that the kernels do not cover.
WideScratch carve_wide_scratch(Arena& arena, const GpuLimits& gpu, const Needs& needs);

}  // namespace tailrace::cuda
