// Choosing a way for ranks to exchange rows that can be trusted. It needs no CUDA, so any build can test it.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "device/communicator.h"
#include "device/device.h"

namespace tailrace::cuda {

/// Sends known values through each of the communicator's calls, at the size of a real step, and says whether they all
/// arrived. Every rank calls it at once. `finish` waits for the device.
bool carries_data(Device& device, Communicator& communicator, const std::function<void()>& finish);

/// The same for all the ranks of one process.
bool carries_data(std::span<Device* const> devices, const Communicators& communicators);

struct Transport {
  /// Completes "the GPUs exchange their sums".
  std::string description;
  /// Throws DeviceError with the cause and the fix.
  std::function<Communicators()> join;
};

/// The first that joins. Its warning tells why those before it did not.
Communicators join_by_first(const std::vector<Transport>& transports);

}  // namespace tailrace::cuda
