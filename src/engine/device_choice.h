#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "cuda/cuda_device.h"
#include "device/device.h"
#include "engine/options.h"

namespace tailrace {

struct ChosenDevice {
  std::unique_ptr<Device> device;
  bool is_cpu = false;
  std::vector<std::string> notices{};
  std::vector<std::string> warnings{};
};

/// The ways to reach a card, which a test may replace.
struct CardAccess {
  std::function<decltype(cuda::survey)> survey = cuda::survey;
  std::function<decltype(cuda::create_device)> create_device = cuda::create_device;
};

/// Obeys the options, then TAILRACE_DEVICE and TAILRACE_KERNELS. The latter lists at most one path for each kind of
/// device ("avx2", "sm80", "avx2,sm80") and never decides between them.
ChosenDevice choose_device(const EngineOptions& options, const CardAccess& cards = {});

}  // namespace tailrace
