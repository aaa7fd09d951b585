#pragma once

#include <memory>
#include <string>
#include <vector>

#include "device/communicator.h"
#include "device/device.h"

// The only header of this folder that others include.
namespace tailrace::cpu {

/// The paths that this processor can run, best first. The last is always "plain".
std::vector<std::string> kernel_paths();

/// The physical cores that this process's affinity and cgroup quota allow.
int default_thread_count();

/// `kernel_path` is one of `kernel_paths()`, or empty for the best; any other is a DeviceError.
/// `threads` is 0 for `default_thread_count()`.
std::unique_ptr<Device> create_device(const std::string& kernel_path, int threads);

/// For two ranks or more, all in this process.
Communicators create_communicators(int ranks);

}  // namespace tailrace::cpu
