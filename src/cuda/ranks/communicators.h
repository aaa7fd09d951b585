#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "cuda/gpu_queue.h"
#include "device/communicator.h"

namespace tailrace::cuda {

enum class CopyRoute : std::uint8_t {
  direct,
  /// Through pinned memory, for hosts on which one GPU cannot reach another's.
  through_host,
};

/// Joins the ranks of one process by events and copies. It serves any GPUs, shared or not, but not CUDA graphs.
Communicators join_by_copies(std::span<Device* const> devices, CopyRoute route);

/// Joins ranks through NCCL, and proves the links before it returns. Throws DeviceError with the cause and the fix.
Communicators join_by_nccl(std::span<Device* const> devices, const World& world,
                           const std::vector<std::string>& library_folders);

}  // namespace tailrace::cuda
