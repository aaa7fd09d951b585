#include "layers/sharding.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "base/error.h"

namespace tailrace {

Share share_of(int total, int unit, Shard shard) {
  const std::int64_t units = ceil_div(total, unit);
  const auto edge = [&](int index) {
    return static_cast<int>(std::min<std::int64_t>(ceil_div(units * index, shard.ranks) * unit, total));
  };
  return {edge(shard.rank), edge(shard.rank + 1) - edge(shard.rank)};
}

MatrixSource take_outputs(const MatrixSource& source, const std::vector<Share>& runs) {
  MatrixSource part{.slices = {}, .gated = source.gated, .gating = source.gating};
  for (const Share& run : runs) {
    int start = 0;
    for (const MatrixSlice& slice : source.slices) {
      const int first = std::max(run.first, start);
      const int end = std::min(run.end(), start + slice.outputs);
      if (first < end) part.slices.push_back({slice.stored, slice.first_output + first - start, end - first});
      start += slice.outputs;
    }
  }
  return part;
}

MatrixSource take_inputs(MatrixSource source, Share run) {
  if (run.count == 0) return {};
  if (run.count == source.inputs()) return source;
  source.first_input = run.first;
  source.input_count = run.count;
  source.biased = run.first == 0;
  return source;
}

std::vector<int> vocabulary_edges(int vocabulary, int ranks) {
  if (const int most = ceil_div(vocabulary, kShardOutputUnit); ranks > most) {
    throw InvalidArgumentError(concat("A vocabulary of ", vocabulary, " tokens cannot be sharded among ", ranks,
                                      " ranks. Use ", most, " at most."));
  }
  std::vector<int> edges = {0};
  for (int rank = 0; rank < ranks; ++rank) edges.push_back(share_of(vocabulary, kShardOutputUnit, {rank, ranks}).end());
  return edges;
}

}  // namespace tailrace
