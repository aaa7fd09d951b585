// The kernels behind AdapterOps. A step's rows are sorted into tiles that have one adapter each. A product then takes
// one launch: its first blocks leave partial sums, for which its later blocks wait, to add them up and expand them.
// A block draws its number as it starts, so none waits for one that has not, in whatever order CUDA starts them.
//
// All hold their weights in registers, which they fill while earlier kernels still run, and take so little shared
// memory that they fit beside a base product. The order of every sum follows from the product's shape alone.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "base/arithmetic.h"
#include "cuda/runtime.h"
#include "device/adapters.h"

namespace tailrace::cuda {

inline constexpr int kLoraTileRows = 16;
/// Ranks are taken in bands of this many.
inline constexpr int kBandRanks = 16;
inline constexpr int kBandSums = kLoraTileRows * kBandRanks;
/// The inputs behind one partial sum.
inline constexpr int kLoraSplitInputs = 1024;

struct LoraTile {
  /// 0 for rows with no adapter, and from 1 up for the adapters; -1 for a tile that the step does not need.
  std::int32_t slot;
  /// Those present come first, and the rest are -1.
  std::array<std::int32_t, kLoraTileRows> rows;
};

/// Enough for any way of sharing the rows among the slots.
inline int most_lora_tiles(int rows, int slots) {
  return (rows + (slots < rows ? slots : rows) * (kLoraTileRows - 1)) / kLoraTileRows;
}

/// A LoraTerm in the compute type, row-major. A rank of 0 means that there is none.
struct alignas(32) CardTerm {
  const std::byte* reduce = nullptr;
  /// Padded with zeros, as a dense matrix is.
  const std::byte* expand = nullptr;
  int rank = 0;
  float scale = 0;
};

/// A partial sum, and the product that wrote it. One access moves both, so a reader that finds its tag needs no fence.
struct alignas(8) TaggedSum {
  float value;
  std::uint32_t tag;
};

/// What the kernels need to know of a product.
struct CardProduct {
  /// Its own, and not 0.
  std::uint32_t tag = 0;
  DType compute_type = DType::f16;
  int inputs = 0;
  int parts = 0;
  std::array<int, kMaxLoraParts> part_outputs = {};
  /// Of the largest rank.
  int bands = 0;
  /// [slots, parts].
  const CardTerm* terms = nullptr;

  TAILRACE_HOST_DEVICE int splits() const { return ceil_div(inputs, kLoraSplitInputs); }
  /// A tile's partial sums are [parts, bands, splits, kLoraTileRows, kBandRanks].
  TAILRACE_HOST_DEVICE std::size_t sums_before(int tile, int part, int band) const {
    return ((static_cast<std::size_t>(tile) * parts + part) * bands + band) * splits() * kBandSums;
  }
};

struct LoraPlan {
  LoraTile* tiles = nullptr;
  int tile_count = 0;
  TaggedSum* partial_sums = nullptr;
  /// The most that any product writes for one tile.
  std::size_t tile_sums = 0;
  /// For each product, by its tag: how many of its blocks have started in this step.
  std::int32_t* started = nullptr;
  int tags = 0;
};

/// Also clears the last step's tags and counts. Later kernels may read the tiles without waiting.
void sort_into_tiles(Launcher& launcher, const BatchRow* rows, int count, const LoraPlan& plan);

/// Adds to an f32 `output`, and overwrites any other. Outputs past its width go to `further_output`.
void adapt_tiles(Launcher& launcher, const LoraPlan& plan, const CardProduct& product, const Rows& input,
                 const Rows& output, const Rows& further_output);

}  // namespace tailrace::cuda
