#include "layers/cache_layout.h"

#include <map>

#include "base/arithmetic.h"

namespace tailrace {
namespace {

using CacheGroups = std::map<int, std::vector<std::size_t>>;

int members_a_page(int window, int layers_per_page, Ratio full_size) {
  return window != 0 ? layers_per_page : layers_per_page * full_size.below / full_size.above;
}

// For 16 bits and layers of one size this is the groups' greatest common divisor. A GPU adds a layer of 16 bits to each
// quantised page, so there a few large pages, some partly unused, can take less.
int cheapest_layers_per_page(const CacheGroups& groups, int layers, int cache_bits, Ratio full_size) {
  const auto block_bits = [&](int layers_per_page) {
    int pages = 0;
    for (const auto& [window, members] : groups) {
      pages += ceil_div(static_cast<int>(members.size()), members_a_page(window, layers_per_page, full_size));
    }
    return std::int64_t{pages} * (layers_per_page * cache_bits + (cache_bits < 16 ? 16 : 0));
  };
  const int fewest = ceil_div(full_size.above, full_size.below);
  int best = layers * fewest;
  for (int count = best - 1; count >= fewest; --count) {
    if (block_bits(count) < block_bits(best)) best = count;
  }
  return best;
}

}  // namespace

CacheLayout::CacheLayout(std::span<const int> windows, int cache_bits, Ratio full_size) : layers(windows.size()) {
  CacheGroups groups;
  for (std::size_t layer = 0; layer < windows.size(); ++layer) groups[windows[layer]].push_back(layer);
  layers_per_page = cheapest_layers_per_page(groups, static_cast<int>(windows.size()), cache_bits, full_size);
  for (const auto& [window, members] : groups) {
    const int each = members_a_page(window, layers_per_page, full_size);
    for (int index = 0; index < std::ssize(members); ++index) {
      if (index % each == 0) table_windows.push_back(window);
      layers[members[index]] = {.layer = index % each,
                                .column = static_cast<int>(table_windows.size()),
                                .window = window,
                                .group = static_cast<int>(group_windows.size())};
    }
    group_windows.push_back(window);
  }
}

}  // namespace tailrace
