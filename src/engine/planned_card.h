#pragma once

#include <cstddef>

#include "engine/device_choice.h"

namespace tailrace {

/// Stand-ins for cards of `total_bytes` each, as many as the options allow, that serve only to plan memory.
/// Weights and pages have their true sizes. Scratch memory and what the driver keeps are estimates.
ChosenDevices plan_cards(const EngineOptions& options, std::size_t total_bytes);

}  // namespace tailrace
