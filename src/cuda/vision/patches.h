// The two kernels around the GEMM in `embed_patches`.
#pragma once

#include "cuda/runtime.h"

namespace tailrace::cuda {

/// Writes each token's normalised pixels as a row. A class token's row, and any columns to spare, are zero.
void cut_patches(Launcher& launcher, const PatchEmbedding& embedding, const ImageTile* tiles, const Rows& patches);

/// Adds each token's position to its projected patch, or to the class token.
void add_positions(Launcher& launcher, const PatchEmbedding& embedding, const Rows& residual);

}  // namespace tailrace::cuda
