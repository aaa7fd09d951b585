#pragma once

#include "cuda/runtime.h"

namespace tailrace::cuda {

/// Copies 32-bit words between the GPU and pinned memory by a kernel. For a step's few inputs and results that is
/// quicker than DMA, which idles the GPU for microseconds as it takes over and hands back.
void small_copy_words(Launcher& launcher, void* to, const void* from, int words);

}  // namespace tailrace::cuda
