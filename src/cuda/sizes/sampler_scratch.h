#pragma once

#include <algorithm>
#include <cstdint>

#include "device/common/arena.h"
#include "device/needs.h"

namespace tailrace::cuda {

/// The logits that one block scans.
inline constexpr int kSliceTokens = 4096;

/// What one block found in its slice of a row of logits.
struct SliceSummary {
  float largest;
  /// Of exp(logit - largest). Not a number if any logit is not finite.
  float mass;
  /// The best token after penalties and biases, as `ranked` packs it.
  std::uint64_t best;
  /// Only for top-p: of exp(score), with that token's score as 0.
  float tempered_mass;
};

/// [rows, room]: some of each row's logits. A row that has more candidates than that is read whole.
struct CandidateLists {
  int room = 0;
  float* logits = nullptr;
  int* tokens = nullptr;
};

/// What the blocks that share a row have gathered so far.
struct Gathered {
  int arrivals;
  int drawable;
  int likeliest;
  /// Of the tokens that top-p must drop, and that are not candidates.
  unsigned long long passed_mass;
};

struct SamplerScratch {
  /// [rows, vocabulary]: the logits after penalties and biases, for rows that have some and draw at random.
  float* adjusted = nullptr;
  SliceSummary* summaries = nullptr;
  Gathered* gathered = nullptr;
  CandidateLists drawable;
  CandidateLists likeliest;
};

inline SamplerScratch carve_sampler_scratch(Arena& arena, const Needs& needs) {
  const std::size_t rows = needs.sample_rows;
  const auto lists_of = [&](int most) {
    const int room = std::min(most, needs.vocabulary);
    return CandidateLists{room, arena.take<float>(rows * room), arena.take<int>(rows * room)};
  };
  return {arena.take<float>(rows * needs.vocabulary),
          arena.take<SliceSummary>(rows * ceil_div(needs.vocabulary, kSliceTokens)), arena.take<Gathered>(rows),
          lists_of(32768), lists_of(4096)};
}

}  // namespace tailrace::cuda
