#include "cpu/patches.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace tailrace::cpu {
namespace {

using Colour = std::array<float, kChannels>;

struct Tap {
  int index = 0;
  float weight = 0;
};

std::array<Tap, 4> bicubic_taps(int output, int outputs, int inputs) {
  constexpr float kA = -0.75F;
  const float ratio = static_cast<float>(inputs) / static_cast<float>(outputs);
  const float centre = std::fma(ratio, static_cast<float>(output) + 0.5F, -0.5F);
  std::array<Tap, 4> taps;
  int index = static_cast<int>(std::floor(centre)) - 1;
  for (Tap& tap : taps) {
    const float x = std::fabs(centre - static_cast<float>(index));
    tap.weight = x <= 1 ? ((kA + 2) * x - (kA + 3)) * x * x + 1 : kA * (x - 1) * (x - 2) * (x - 2);
    tap.index = std::clamp(index++, 0, inputs - 1);
  }
  return taps;
}

Colour pixel_at(const ImageTile& tile, int x, int y) {
  const std::uint8_t* pixel = tile.pixels + (static_cast<std::size_t>(y) * tile.width + x) * kChannels;
  return {static_cast<float>(pixel[0]), static_cast<float>(pixel[1]), static_cast<float>(pixel[2])};
}

Colour resized_pixel_at(const ImageTile& tile, int tile_size, int x, int y) {
  const std::array<Tap, 4> columns = bicubic_taps(x, tile_size, tile.width);
  Colour sum{};
  for (const Tap& row : bicubic_taps(y, tile_size, tile.height)) {
    for (const Tap& column : columns) {
      const Colour pixel = pixel_at(tile, column.index, row.index);
      for (int channel = 0; channel < kChannels; ++channel) sum[channel] += row.weight * column.weight * pixel[channel];
    }
  }
  return sum;
}

}  // namespace

void read_patch(const PatchEmbedding& embedding, const ImageTile& tile, int patch, float* values) {
  const int side = embedding.patch_size;
  const int left = patch % embedding.grid_side() * side;
  const int top = patch / embedding.grid_side() * side;
  const std::size_t plane = static_cast<std::size_t>(side) * side;
  for (int y = top; y < top + side; ++y) {
    for (int x = left; x < left + side; ++x, ++values) {
      const Colour colour = tile.resized ? resized_pixel_at(tile, embedding.tile_size, x, y)
                                         : pixel_at(tile, tile.left + x, tile.top + y);
      for (int channel = 0; channel < kChannels; ++channel) {
        values[channel * plane] = (colour[channel] / 255 - embedding.mean[channel]) / embedding.deviation[channel];
      }
    }
  }
}

}  // namespace tailrace::cpu
