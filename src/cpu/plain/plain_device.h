#pragma once

#include <memory>

#include "device/device.h"

namespace tailrace::cpu {

/// The simplest right code for each op: the oracle for all other kernels, and the path for any processor.
std::unique_ptr<Device> create_plain_device(int threads);

}  // namespace tailrace::cpu
