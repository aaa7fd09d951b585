#include "cpu/cpu_device.h"

#include <sys/auxv.h>

#include <functional>

#include "base/error.h"
#include "base/machine.h"
#include "cpu/plain/plain_device.h"
#include "cpu/vector/vector_device.h"

namespace tailrace::cpu {
namespace {

struct KernelPath {
  std::string name;
  std::function<std::unique_ptr<Device>(int threads)> create;
};

std::vector<KernelPath> runnable_paths() {
  std::vector<KernelPath> paths;
  [[maybe_unused]] const auto add = [&](const Kernels& kernels, const DenseKernels* bf16_pairs) {
    Kernels chosen = kernels;
    chosen.bf16_pairs = bf16_pairs;
    paths.push_back({kernels.name, [chosen](int threads) { return create_vector_device(chosen, threads); }});
  };
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512vnni")) {
    // Only on AMD's cores has that instruction been measured to beat two multiply-adds of floats.
    const bool has_fast_bf16 = __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd");
    add(kAvx512Kernels, has_fast_bf16 ? &kAvx512Bf16Kernels : nullptr);
  }
  // Every processor with these two has F16C as well.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) add(kAvx2Kernels, nullptr);
#elif defined(__aarch64__)
  if ((getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0) add(kNeonKernels, nullptr);
#endif
  paths.push_back({"plain", create_plain_device});
  return paths;
}

}  // namespace

std::vector<std::string> kernel_paths() {
  std::vector<std::string> names;
  for (const KernelPath& path : runnable_paths()) names.push_back(path.name);
  return names;
}

int default_thread_count() { return usable_cores(allowed_cpus()); }

std::unique_ptr<Device> create_device(const std::string& kernel_path, int threads) {
  std::string choices;
  for (const KernelPath& path : runnable_paths()) {
    if (kernel_path.empty() || kernel_path == path.name) {
      return path.create(threads == 0 ? default_thread_count() : threads);
    }
    choices += concat(choices.empty() ? "" : ", ", path.name);
  }
  throw DeviceError(concat("There are no '", kernel_path, "' kernels for this CPU. Unset TAILRACE_KERNELS, or set it ",
                           "to one of: ", choices, "."));
}

}  // namespace tailrace::cpu
