#pragma once

#include <vector>

#include "device/common/arena.h"
#include "layers/encoder/spec.h"

namespace tailrace {

/// Pools each text's rows, and takes the result through any dense layers.
class PoolingHead {
 public:
  PoolingHead(const PoolingHeadSpec& spec, WeightList& weights);

  int width() const { return widths_.back(); }
  std::size_t scratch_bytes(int texts) const;
  /// Returns an f32 row for each text, which lies in `scratch`.
  Rows run(Device& device, const Rows& rows, const PackedTexts& texts, Arena scratch) const;

 private:
  std::vector<Pooling> poolings_;
  std::vector<HeadLayer> layers_;
  /// After pooling, and after each layer.
  std::vector<int> widths_;
};

}  // namespace tailrace
