#pragma once

#include <memory>

#include "device/weights.h"

namespace tailrace::cuda {

/// A loader that packs all its weights into one allocation on `gpu`.
std::unique_ptr<WeightLoader> create_gpu_loader(int gpu);

}  // namespace tailrace::cuda
