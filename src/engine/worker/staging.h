#pragma once

#include <span>

#include "engine/worker/rank.h"
#include "engine/worker/step.h"

// From a step's plan and requests to the bytes that the ranks take.
namespace tailrace {

/// Fills in all of the step's inputs but its tiles and masks, and uploads any embeddings to `rank`, which is rank 0.
void stage_inputs(Step& step, Rank& rank);

/// For the step that was launched last. It notes the chunks that are dropped.
std::span<const std::uint32_t> stage_masks(Step& step, const StepCapacity& capacity);

}  // namespace tailrace
