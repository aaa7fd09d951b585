#pragma once

#include <memory>

#include "base/thread_pool.h"
#include "device/adapters.h"

namespace tailrace::cpu {

/// Gathers each adapter's rows and gives them to `device`'s own products, so it serves every kernel path.
std::shared_ptr<AdapterOps> create_adapter_ops(Device& device, ThreadPool& pool);

}  // namespace tailrace::cpu
