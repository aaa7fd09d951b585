#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace tailrace {

/// Of a token's entry in a `RouteLog`: `chosen` experts for each layer. It has no layers where nothing is logged.
struct RouteShape {
  int layers = 0;
  int chosen = 0;
  /// The layers without experts, whose places no op writes.
  std::vector<int> dense_layers = {};

  int width() const { return layers * chosen; }
  std::size_t bytes(std::size_t tokens) const { return tokens * width() * sizeof(std::uint16_t); }
};

}  // namespace tailrace
