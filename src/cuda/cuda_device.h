#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "cuda/support.h"
#include "device/communicator.h"
#include "device/device.h"

// With sizes/ and caller_context.h, all that other folders include of this one. It needs no CUDA.
namespace tailrace::cuda {

struct Gpu : GpuFacts {
  int index = 0;
  std::size_t total_bytes = 0;
  /// The paths that this GPU can run, best first: "sm90", "sm80".
  std::vector<std::string> kernel_paths;
  /// Why we cannot use the GPU, and the fix. Empty if we can.
  std::string problem;
};

struct Survey {
  /// The toolkit that built us, such as "12.1". Empty in a build without CUDA.
  std::string build_version;
  /// The oldest driver that runs this build, such as "525".
  std::string driver_needed;
  /// The newest CUDA that the driver supports. Empty if there is no driver.
  std::string driver_version;
  /// The cuBLASLt that would be used. Empty if none was found or there is no GPU.
  std::string cublas_path;
  std::vector<Gpu> gpus;
  /// Set when the machine has an NVIDIA driver but its GPUs cannot be listed or used by this build: the cause and fix.
  std::string problem;
};

/// Looks for GPUs without creating a context on any. `library_folders` are searched for cuBLASLt, after any copy that
/// the process has loaded and before the system's.
Survey survey(const std::vector<std::string>& library_folders);

/// `kernel_path` is one of the GPU's, or empty for its best. Throws DeviceError with the cause and the fix.
std::unique_ptr<Device> create_device(int index, const std::string& kernel_path,
                                      const std::vector<std::string>& library_folders);

/// The same for a GPU from `survey`, whose facts a test may have changed.
std::unique_ptr<Device> open_gpu(const Gpu& gpu, const std::string& kernel_path, const std::string& cublas_path);

/// Joins two ranks or more. `devices` come from `create_device`, one for each of this process's ranks, and several may
/// be on one GPU. `library_folders` are searched for NCCL. Throws DeviceError with the cause and the fix.
Communicators create_communicators(std::span<Device* const> devices, const World& world,
                                   const std::vector<std::string>& library_folders);

}  // namespace tailrace::cuda
