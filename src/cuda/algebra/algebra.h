#pragma once

#include <memory>

#include "cuda/card_queue.h"
#include "device/algebra.h"

namespace tailrace::cuda {

std::unique_ptr<Algebra> create_algebra(CardQueue& queue);

}  // namespace tailrace::cuda
