#pragma once

#include <array>
#include <cstdint>
#include <memory>

#include "base/arithmetic.h"
#include "device/weights.h"

namespace tailrace {

/// One square input of a vision transformer, taken from an 8-bit RGB picture.
struct ImageTile {
  /// Device memory, [height, width, 3].
  const std::uint8_t* pixels = nullptr;
  std::int32_t width = 0;
  std::int32_t height = 0;
  /// The tile's corner in the picture.
  std::int32_t left = 0;
  std::int32_t top = 0;
  /// The tile is instead the whole picture, resized as PyTorch's bicubic does: four taps, no rounding and no clamping.
  bool resized = false;
};

/// A tile's rows are the class token, if any, then its patches row by row. A patch's row is the projection of its
/// values (pixel / 255 - mean) / deviation, rounded to the activation type. Every row then gains its row of
/// `positions`.
struct PatchEmbedding {
  int tile_size = 0;
  int patch_size = 0;
  std::array<float, 3> mean{};
  std::array<float, 3> deviation{};
  /// Dense and `padded`, with or without a bias. Its inputs are [channel, y, x].
  std::shared_ptr<const Matrix> projection;
  /// [tokens, width].
  std::shared_ptr<const Vector> positions;
  /// [width], or null.
  std::shared_ptr<const Vector> class_token;

  int grid_side() const { return tile_size / patch_size; }
  int tokens() const { return grid_side() * grid_side() + (class_token ? 1 : 0); }
};

}  // namespace tailrace
