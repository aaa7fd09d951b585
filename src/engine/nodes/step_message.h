#pragma once

#include <cstddef>
#include <string_view>

#include "cluster/message.h"
#include "engine/memory_plan.h"
#include "engine/worker/step_inputs.h"

namespace tailrace {

Message encode_step(const StepInputs& step);

std::size_t longest_step_message(const StepCapacity& most);

/// Throws DeviceError unless a rank above 0 can run the step within the memory that the plan gave it.
StepInputs decode_step(std::string_view message, const StepCapacity& most, const MemoryPlan& plan, int loras = 0);

/// The message that follows a step with masks. Any bits are safe.
std::string_view encode_masks(std::span<const std::uint32_t> masks);
std::vector<std::uint32_t> decode_masks(std::string_view message, const StepInputs& step);

}  // namespace tailrace
