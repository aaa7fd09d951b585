#pragma once

#include "cuda/runtime.h"
#include "cuda/sizes/sampler_scratch.h"

namespace tailrace::cuda {

void sample(Launcher& launcher, const SamplerScratch& scratch, const Rows& logits, const Batch& batch,
            const Sampling& sampling);

}  // namespace tailrace::cuda
