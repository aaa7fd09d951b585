#pragma once

#include <memory>

#include "cpu/vector/kernels.h"
#include "device/device.h"

namespace tailrace::cpu {

/// The fast path, over the kernels of an instruction set that this processor has.
std::unique_ptr<Device> create_vector_device(const Kernels& kernels, int threads);

}  // namespace tailrace::cpu
