#pragma once

#include "cuda/runtime.h"

namespace tailrace::cuda {

/// Copies 32-bit words between the card and pinned memory by a kernel. For a step's few inputs and results that is
/// quicker than the copy engine, which idles the card for microseconds as it takes over and hands back.
void shuttle_words(Launcher& launcher, void* to, const void* from, int words);

}  // namespace tailrace::cuda
