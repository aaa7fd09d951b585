// The kernels behind AdapterOps. A step's rows are sorted into tiles that have one adapter each. Each GEMM's LoRA takes
// one launch: the first blocks apply lora_a by split-K, and later blocks wait for those sums and apply lora_b.
// CUDA may start blocks in any order. If the waiting blocks are too few to fill the GPU, the others still find room.
// If not, each block draws its number as it starts, which takes a microsecond, so none waits for one that has not.
//
// All hold their weights in registers, which they fill while earlier kernels still run, and take so little shared
// memory that they fit beside the base GEMM. The order of every sum follows from the GEMM's shape alone.
#pragma once

#include "cuda/runtime.h"
#include "cuda/sizes/lora.h"

namespace tailrace::cuda {

/// Also clears the last step's tags and counts. Later kernels may read the tiles without waiting.
void sort_into_tiles(Launcher& launcher, const BatchRow* rows, int count, const LoraPlan& plan);

/// Adds to an f32 `output`, and overwrites any other. Outputs past its width go to `further_output`.
void adapt_tiles(Launcher& launcher, const LoraPlan& plan, const LoraShape& lora, const Rows& input, const Rows& output,
                 const Rows& further_output);

}  // namespace tailrace::cuda
