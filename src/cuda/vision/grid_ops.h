#pragma once

#include <memory>

#include "cuda/card_queue.h"

namespace tailrace::cuda {

std::shared_ptr<GridOps> create_grid_ops(CardQueue& queue);

}  // namespace tailrace::cuda
