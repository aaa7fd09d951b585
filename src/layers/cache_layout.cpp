#include "layers/cache_layout.h"

#include <map>

#include "base/arithmetic.h"

namespace tailrace {
namespace {

using CacheGroups = std::map<int, std::vector<std::size_t>>;

// For 16 bits this is the groups' greatest common divisor. A GPU adds a layer of 16 bits to each quantised page, so
// there a few large pages, some partly unused, can take less.
int cheapest_layers_per_page(const CacheGroups& groups, int layers, int cache_bits) {
  const auto block_bits = [&](int layers_per_page) {
    int pages = 0;
    for (const auto& [window, members] : groups) pages += ceil_div(static_cast<int>(members.size()), layers_per_page);
    return pages * (layers_per_page * cache_bits + (cache_bits < 16 ? 16 : 0));
  };
  int best = layers;
  for (int count = layers - 1; count > 0; --count) {
    if (block_bits(count) < block_bits(best)) best = count;
  }
  return best;
}

}  // namespace

CacheLayout::CacheLayout(std::span<const int> windows, int cache_bits) : layers(windows.size()) {
  CacheGroups groups;
  for (std::size_t layer = 0; layer < windows.size(); ++layer) groups[windows[layer]].push_back(layer);
  layers_per_page = cheapest_layers_per_page(groups, static_cast<int>(windows.size()), cache_bits);
  for (const auto& [window, members] : groups) {
    for (int index = 0; index < std::ssize(members); ++index) {
      if (index % layers_per_page == 0) table_windows.push_back(window);
      layers[members[index]] = {.layer = index % layers_per_page,
                                .column = static_cast<int>(table_windows.size()),
                                .window = window,
                                .group = static_cast<int>(group_windows.size())};
    }
    group_windows.push_back(window);
  }
}

}  // namespace tailrace
