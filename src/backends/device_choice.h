#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "cpu/cpu_device.h"
#include "cuda/caller_context.h"
#include "cuda/cuda_device.h"
#include "cuda/foreign_memory.h"
#include "device/device.h"
#include "tailrace/options.h"

namespace tailrace {

using cuda::CallerContext;
inline constexpr auto& download_from_gpu = cuda::download;
using cuda::wait_for_gpu;

struct DeviceOptions : LoadOptions {
  /// Searched for cuBLASLt and NCCL.
  std::vector<std::string> library_folders;
};

/// A device and a communicator for each of this process's ranks.
struct ChosenDevices {
  static ChosenDevices sole(std::unique_ptr<Device> device, bool is_cpu);

  std::vector<std::unique_ptr<Device>> devices;
  /// Equal for ranks that share memory.
  std::vector<int> places;
  Communicators communicators;
  bool is_cpu = false;
  std::vector<std::string> notices;
  std::vector<std::string> warnings;
};

/// The ways to reach a GPU, which a test may replace.
struct GpuAccess {
  std::function<decltype(cuda::survey)> survey = cuda::survey;
  std::function<decltype(cuda::create_device)> create_device = cuda::create_device;
  std::function<decltype(cuda::create_communicators)> create_communicators = cuda::create_communicators;
};

/// Obeys the options, then TAILRACE_DEVICE and TAILRACE_KERNELS. The latter lists at most one path for each kind of
/// device ("avx2", "sm80", "avx2,sm80") and never decides between them.
/// A `world` of no ranks means that this process holds all. In any other, `tp` and `devices` speak of its own ranks,
/// and ranks on the CPU need `join_cpus`.
ChosenDevices choose_devices(const DeviceOptions& options, const World& world = {.ranks = 0},
                             const GpuAccess& gpus = {}, const std::function<Communicators()>& join_cpus = nullptr);

/// Whether `choose_devices` would take the CPU in a world of several processes. It opens no GPU.
bool chooses_cpu(const DeviceOptions& options);

}  // namespace tailrace
