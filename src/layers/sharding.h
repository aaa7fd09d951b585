// The tools with which each kind of sublayer divides itself for tensor parallelism. Shares may be uneven or empty, but
// rank 0's is never empty.
#pragma once

#include <vector>

#include "device/weights.h"

namespace tailrace {

// Where a quantised matrix may be divided.
inline constexpr int kShardOutputUnit = 8;
inline constexpr int kShardInputUnit = 32;

struct Shard {
  int rank = 0;
  int ranks = 1;
};

struct Share {
  int first = 0;
  int count = 0;

  int end() const { return first + count; }
};

/// One of the runs that cover `total`, each starting at a multiple of `unit`.
Share share_of(int total, int unit, Shard shard);

/// Column parallel: stacks these runs of the source's stacked outputs.
MatrixSource take_outputs(const MatrixSource& source, const std::vector<Share>& runs);
/// Row parallel: the ranks' results add up to the whole's, so only the one with the first inputs adds the bias.
MatrixSource take_inputs(MatrixSource source, Share run);

/// Where each rank's tokens start, then the vocabulary's size. Throws InvalidArgumentError if a rank would have none.
std::vector<int> vocabulary_edges(int vocabulary, int ranks);

inline bool is_quantized(const MatrixSource& source) {
  return source.slices.front().stored->format != WeightFormat::dense;
}

}  // namespace tailrace
