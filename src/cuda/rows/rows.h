// The ops that treat each row by itself. Widths are multiples of 4.
#pragma once

#include "cuda/runtime.h"
#include "cuda/weights/packed.h"

namespace tailrace::cuda {

void embed(Launcher& launcher, const PackedMatrix& table, const Batch& batch, const Rows& residual);
void gather_rows(Launcher& launcher, const Rows& input, const std::int32_t* indices, const Rows& output);
void normalize(Launcher& launcher, const Rows& input, const Norm& norm, const Rows& output);

}  // namespace tailrace::cuda
