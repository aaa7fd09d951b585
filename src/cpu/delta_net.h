#pragma once

#include "base/thread_pool.h"
#include "device/delta_net.h"

namespace tailrace::cpu {

/// `Device::delta_net`. It goes token by token, so neither chunks nor drafts change a bit.
void run_delta_net(ThreadPool& pool, const Rows& qkvz, const Rows& gates, const Batch& batch, const StatePool& states,
                   const DeltaNetLayer& layer, const Rows& output);

}  // namespace tailrace::cpu
