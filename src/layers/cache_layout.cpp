#include "layers/cache_layout.h"

#include <map>
#include <numeric>

namespace tailrace {

CacheLayout::CacheLayout(std::span<const int> windows) : layers(windows.size()) {
  std::map<int, std::vector<std::size_t>> groups;
  for (std::size_t layer = 0; layer < windows.size(); ++layer) groups[windows[layer]].push_back(layer);
  for (const auto& [window, members] : groups) layers_per_page = std::gcd(layers_per_page, static_cast<int>(members.size()));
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
