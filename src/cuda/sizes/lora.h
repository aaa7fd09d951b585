// How a GPU holds LoRA adapters, and what their kernels work in. See cuda/adapters/kernels.h.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "base/arithmetic.h"
#include "device/adapters.h"
#include "device/common/arena.h"
#include "device/needs.h"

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
struct alignas(32) LoraWeights {
  const std::byte* lora_a = nullptr;
  /// Padded with zeros, as a dense matrix is.
  const std::byte* lora_b = nullptr;
  int rank = 0;
  float scale = 0;
};

/// A partial sum, and the GEMM that wrote it. One access moves both, so a reader that finds its tag needs no fence.
struct alignas(8) TaggedSum {
  float value;
  std::uint32_t tag;
};

/// What the kernels need to know of one GEMM's LoRA.
struct LoraShape {
  /// Unique, and not 0.
  std::uint32_t tag = 0;
  DType compute_type = DType::f16;
  int inputs = 0;
  int parts = 0;
  std::array<int, kMaxLoraParts> part_outputs = {};
  /// Of the largest rank.
  int bands = 0;
  /// [slots, parts].
  const LoraWeights* terms = nullptr;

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
  /// The most that any GEMM's LoRA writes for one tile.
  std::size_t tile_sums = 0;
  /// For each GEMM, by its tag: how many of its blocks have started in this step. Then, for each, whether its input
  /// is ready.
  std::int32_t* started = nullptr;
  int tags = 0;

  TAILRACE_HOST_DEVICE std::int32_t* input_signal(std::uint32_t tag) const { return started + tags + tag; }
};

struct GpuLoraSet final : LoraSet {
  /// A term of one of the caller's adapters, which the LoRA kernel applies to rows wherever they lie.
  struct Term {
    /// Among the outputs of `lora_a`.
    std::size_t first_rank = 0;
    int rank = 0;
    float scale = 0;
    std::shared_ptr<const Matrix> lora_b;
  };

  /// A term of the image adapter. Its rows come in long runs and its rank is large, so it takes plain GEMMs.
  struct ImageTerm {
    std::shared_ptr<const Matrix> lora_a;
    std::shared_ptr<const Matrix> lora_b;
    /// For the outputs of `lora_a`; null for 1.
    std::shared_ptr<const Vector> scales;
  };

  GpuLoraSet(const LoraParts& parts, DType compute_type, WeightList& weights);
  void declare(Needs& needs) const override;

  /// Lacks its tag and its terms.
  LoraShape shape;
  int slots;
  /// Those of all the `terms`, stacked, since each alone would be padded to a whole panel. Null if there are none.
  std::shared_ptr<const Matrix> lora_a;
  /// As in `LoraShape`.
  std::vector<Term> terms;
  /// Empty, or one for all the outputs, or one for each gated half.
  std::vector<ImageTerm> image_terms;
};

struct LoraScratch {
  LoraPlan plan;
  /// Each set's in turn.
  LoraWeights* weights = nullptr;
  /// For the results of an image term's `lora_a`.
  std::byte* low_rank = nullptr;
};

LoraScratch carve_lora_scratch(Arena& arena, const Needs& needs);

}  // namespace tailrace::cuda
