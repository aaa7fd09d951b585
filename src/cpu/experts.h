#pragma once

#include <memory>

#include "base/thread_pool.h"
#include "device/experts.h"

namespace tailrace::cpu {

/// Sorts rows by expert and leaves the products to `device`, so it is as plain or as fast as that kernel path.
std::shared_ptr<ExpertOps> create_expert_ops(Device& device, ThreadPool& pool);

}  // namespace tailrace::cpu
