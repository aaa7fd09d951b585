#pragma once

#include <memory>

#include "cuda/card_queue.h"
#include "device/experts.h"

namespace tailrace::cuda {

std::shared_ptr<ExpertOps> create_expert_ops(CardQueue& queue);

}  // namespace tailrace::cuda
