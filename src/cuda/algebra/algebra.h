#pragma once

#include <memory>

#include "cuda/gpu_queue.h"
#include "device/algebra.h"

namespace tailrace::cuda {

std::unique_ptr<Algebra> create_algebra(GpuQueue& queue);

}  // namespace tailrace::cuda
