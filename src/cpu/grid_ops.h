#pragma once

#include <memory>

#include "base/thread_pool.h"
#include "device/device.h"

namespace tailrace::cpu {

/// They attend by the device's own `attend_tiles`, and so are plain or fast as it is.
std::shared_ptr<GridOps> create_grid_ops(Device& device, ThreadPool& pool);

}  // namespace tailrace::cpu
