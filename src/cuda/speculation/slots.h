#pragma once

#include "cuda/runtime.h"

namespace tailrace::cuda {

void begin_step(Launcher& launcher, const Batch& batch, const SlotStep& step);
void accept(Launcher& launcher, const Batch& batch, const SlotStep& step);

}  // namespace tailrace::cuda
