#pragma once

#include <vector>

#include "layers/decoder_spec.h"

// How a model is cut among ranks. Shares may be uneven or empty, but rank 0's is never empty.
namespace tailrace {

struct Share {
  int first = 0;
  int count = 0;

  int end() const { return first + count; }
};

/// One of `parts` runs that cover `total`, each starting at a multiple of `unit`.
Share share_of(int total, int unit, int part, int parts);

struct HeadShare {
  Share query;
  Share kv;
};

/// Whole KV heads with their query heads; or, when ranks outnumber KV heads, one KV head with some of its query heads.
HeadShare head_share(const DecoderShape& shape, int rank, int ranks);

/// Where each rank's tokens start, then the vocabulary's size. Throws InvalidArgumentError if a rank would have none.
std::vector<int> vocabulary_edges(int vocabulary, int ranks);

/// One rank's part. Its shape has the rank's own heads and MLP width, but the whole vocabulary. With no heads or no
/// MLP width, that part of each layer is empty.
DecoderSpec cut_decoder(const DecoderSpec& whole, int rank, int ranks);

}  // namespace tailrace
