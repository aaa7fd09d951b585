// The kernels behind GridOps.
#pragma once

#include <cstdint>

#include "cuda/runtime.h"
#include "device/grid.h"

namespace tailrace::cuda {

void cut_grid_patches(Launcher& launcher, const std::uint8_t* pixels, const PatchGrid& grid, const PatchFormat& format,
                      int first_row, const Rows& patches);

void turn_grid_heads(Launcher& launcher, const Rows& qkv, const GridAttention& attention);

/// For queries and keys that have been turned.
void attend_grid(Launcher& launcher, const Rows& qkv, const GridAttention& attention, const Rows& output);

}  // namespace tailrace::cuda
