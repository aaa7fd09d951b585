#pragma once

#include "cuda/runtime.h"
#include "cuda/sizes/delta_net_scratch.h"

namespace tailrace::cuda {

void delta_net(Launcher& launcher, const DeltaNetScratch& scratch, const Rows& qkvz, const Rows& gates,
               const Batch& batch, const StatePool& states, const DeltaNetLayer& layer, const Rows& output);

}  // namespace tailrace::cuda
