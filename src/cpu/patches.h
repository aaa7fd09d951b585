#pragma once

#include "device/vision.h"

namespace tailrace::cpu {

inline constexpr int kChannels = 3;

/// Writes the normalised values of a tile's patch, counted row by row, as [channel, y, x].
void read_patch(const PatchEmbedding& embedding, const ImageTile& tile, int patch, float* values);

}  // namespace tailrace::cpu
