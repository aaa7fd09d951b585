#pragma once

#include <span>
#include <vector>

#include "device/attention.h"

namespace tailrace {

struct Ratio {
  int above = 1;
  int below = 1;
};

/// Deals a decoder's cached sublayers into equal pages. Those with one window form a group, whose pages come and go
/// together. A page holds as many sublayers as makes a block of tokens smallest, so a group may take several pages for
/// a block, each in a page table of its own. A model whose layers are alike has one table.
struct CacheLayout {
  /// Takes each cached sublayer's window. One with none takes `full_size` times the room of the others, which is the
  /// room that `layers_per_page` counts.
  explicit CacheLayout(std::span<const int> windows, int cache_bits = 16, Ratio full_size = {});

  int layers_per_page = 0;
  std::vector<int> group_windows;
  /// Table t is column t + 1 of `Batch::pages`.
  std::vector<int> table_windows;
  /// One for each sublayer.
  std::vector<PagedLayer> layers;
};

}  // namespace tailrace
