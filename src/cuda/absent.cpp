// Stands in for this folder in a build without CUDA.
#include <unistd.h>

#include "base/error.h"
#include "cuda/cuda_device.h"
#include "cuda/foreign_memory.h"

namespace tailrace::cuda {
namespace {

constexpr const char* kBuiltWithoutCuda =
    "this build of Tailrace has no CUDA code. Put nvcc 12.1 or later on the PATH, or set TAILRACE_CUDA to a toolkit's "
    "folder, and install again";

}  // namespace

Survey survey(const std::vector<std::string>& /*library_folders*/) {
  Survey found;
  if (access("/dev/nvidiactl", F_OK) == 0) {
    found.problem = concat("The machine has an NVIDIA driver, but ", kBuiltWithoutCuda, ".");
  }
  return found;
}

std::unique_ptr<Device> create_device(int index, const std::string& /*kernel_path*/,
                                      const std::vector<std::string>& /*library_folders*/) {
  throw DeviceError(concat("Cannot use GPU ", index, ": ", kBuiltWithoutCuda, "."));
}

std::unique_ptr<Device> open_gpu(const Gpu& gpu, const std::string& kernel_path, const std::string& /*cublas_path*/) {
  return create_device(gpu.index, kernel_path, {});
}

void wait_for_gpu(int gpu) { create_device(gpu, "", {}); }

void download(void* /*to*/, const void* /*from*/, std::size_t /*bytes*/) { wait_for_gpu(0); }

Communicators create_communicators(std::span<Device* const> /*devices*/, const World& /*world*/,
                                   const std::vector<std::string>& /*library_folders*/) {
  throw DeviceError(concat("Cannot join GPUs: ", kBuiltWithoutCuda, "."));
}

}  // namespace tailrace::cuda
