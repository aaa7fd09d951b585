#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "backends/device_choice.h"

namespace tailrace {

/// What planning needs of `ChosenDevices`, for GPUs that are not here.
struct PlannedGpus {
  std::vector<std::unique_ptr<DeviceSizes>> devices;
  std::vector<int> places;
  Communicators communicators;
};

/// As many GPUs of `total_bytes` each as the options allow. Weights and pages have their true sizes, and scratch memory
/// is that of a large GPU on the sm80 path, which takes the most. What the driver and NCCL keep is an estimate.
PlannedGpus plan_gpus(const DeviceOptions& options, std::size_t total_bytes);

}  // namespace tailrace
