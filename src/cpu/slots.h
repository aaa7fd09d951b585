#pragma once

#include "device/speculation.h"

// `Device::begin_step` and `Device::accept`, for one of the batch's sequences.
namespace tailrace::cpu {

void resume_sequence(const SlotStep& step, int index);
void accept_draws(const Batch& batch, const SlotStep& step, int index);

}  // namespace tailrace::cpu
