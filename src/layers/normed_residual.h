#pragma once

#include <array>
#include <vector>

#include "layers/decoder_spec.h"

namespace tailrace {

/// The residual of a decoder whose sublayers have an `OutputNorm`. A norm needs the sum of all the ranks' terms, so
/// each sublayer runs on a copy of the residual, which its term overwrites.
class NormedResidual {
 public:
  /// The second has rows only if some sublayers run side by side.
  using Copies = std::array<Rows, 2>;

  NormedResidual(const DecoderSpec& spec, WeightList& weights);

  Copies carve(Arena& arena, int rows) const;
  /// Scales the embeddings in `residual`.
  void start(const StepContext& step, const Copies& copies, const Rows& residual) const;
  /// For each sublayer in turn, after that.
  void run(std::size_t index, const Sublayer& sublayer, StepContext step, const Copies& copies,
           const Rows& residual) const;

 private:
  struct Entry {
    Norm norm;
    float factor;
    Norm joint;
  };

  bool is_joint(std::size_t index) const { return index < entries_.size() && entries_[index].joint.weight; }
  /// Those that sublayer `next`, and any beside it, will read.
  Copies copies_for(std::size_t next, const Copies& copies, int rows) const;

  int hidden_size_;
  float embedding_scale_;
  std::vector<Entry> entries_;
};

}  // namespace tailrace
