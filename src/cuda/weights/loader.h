#pragma once

#include <memory>

#include "device/weights.h"

namespace tailrace::cuda {

/// A loader that packs all its weights into one allocation on `card`.
std::unique_ptr<WeightLoader> create_card_loader(int card);

}  // namespace tailrace::cuda
