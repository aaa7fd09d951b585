#pragma once

#include <memory>

#include "cuda/card_queue.h"
#include "device/adapters.h"

namespace tailrace::cuda {

std::shared_ptr<AdapterOps> create_adapter_ops(CardQueue& queue);

}  // namespace tailrace::cuda
