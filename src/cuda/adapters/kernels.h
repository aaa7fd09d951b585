// The kernels behind AdapterOps. A step's rows are sorted into tiles that have one adapter each. A product then takes
// one launch: its first blocks leave partial sums, for which its later blocks wait, to add them up and expand them.
// A block draws its number as it starts, so none waits for one that has not, in whatever order CUDA starts them.
//
// All hold their weights in registers, which they fill while earlier kernels still run, and take so little shared
// memory that they fit beside a base product. The order of every sum follows from the product's shape alone.
#pragma once

#include "cuda/runtime.h"
#include "cuda/sizes/lora.h"

namespace tailrace::cuda {

/// Also clears the last step's tags and counts. Later kernels may read the tiles without waiting.
void sort_into_tiles(Launcher& launcher, const BatchRow* rows, int count, const LoraPlan& plan);

/// Adds to an f32 `output`, and overwrites any other. Outputs past its width go to `further_output`.
void adapt_tiles(Launcher& launcher, const LoraPlan& plan, const LoraShape& product, const Rows& input,
                 const Rows& output, const Rows& further_output);

}  // namespace tailrace::cuda
