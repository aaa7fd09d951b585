#include <cuda_runtime_api.h>
#include <unistd.h>

#include <cstdlib>

#include "base/error.h"
#include "cuda/cuda_device.h"
#include "cuda/libraries.h"

namespace tailrace::cuda {
namespace {

Gpu describe_gpu(int index, int driver_version, const Survey& machine) {
  Gpu gpu;
  gpu.index = index;
  cudaDeviceProp properties{};
  if (const cudaError_t status = cudaGetDeviceProperties(&properties, index); status != cudaSuccess) {
    gpu.problem = concat("Its properties cannot be read: ", cudaGetErrorString(status), ". Check it with nvidia-smi.");
    return gpu;
  }
  gpu.name = properties.name;
  gpu.compute_capability = properties.major * 10 + properties.minor;
  gpu.total_bytes = properties.totalGlobalMem;
  gpu.multiprocessors = properties.multiProcessorCount;
  gpu.integrated = properties.integrated != 0;
  gpu.driver_version = driver_version;
  gpu.build_version = CUDART_VERSION;
  gpu.native_code = {TAILRACE_NATIVE_CODE};
  gpu.cublas_version = [path = machine.cublas_path] { return cublas_version(path); };
  gpu.problem = code_problem(gpu);
  if (!gpu.problem.empty()) return gpu;
  // That path uses programmatic dependent launch, for which every kernel needs Hopper's own code.
  if (gpu.compute_capability == kHopper && has_native_code(gpu)) gpu.kernel_paths.emplace_back("sm90");
  gpu.kernel_paths.emplace_back("sm80");
  if (machine.cublas_path.empty()) {
    gpu.problem = concat("cuBLASLt was not found. Install Tailrace with the extra cuda", kBuildMajor,
                         ", or put the folder of libcublasLt.so.", kBuildMajor, " in LD_LIBRARY_PATH.");
  }
  return gpu;
}

}  // namespace

Survey survey(const std::vector<std::string>& library_folders) {
  // Older drivers would load all of cuBLASLt's kernels at once, which takes seconds and a gigabyte.
  setenv("CUDA_MODULE_LOADING", "LAZY", 0);
  Survey found;
  found.build_version = version_text(CUDART_VERSION);
  found.driver_needed = kBuildMajor >= 13 ? "580" : "525";
  int driver_version = 0;
  if (cudaDriverGetVersion(&driver_version) != cudaSuccess || driver_version == 0) {
    if (access("/dev/nvidiactl", F_OK) == 0) {
      found.problem =
          "The machine has an NVIDIA GPU, but the driver's libcuda.so.1 cannot be opened. Install the driver's "
          "libraries; in a container, start it with --gpus all.";
    }
    return found;
  }
  found.driver_version = version_text(driver_version);
  if (driver_version / 1000 < kBuildMajor) {
    found.problem = concat("The driver supports CUDA ", found.driver_version, ", but this build uses CUDA ",
                           found.build_version, ", which needs driver ", found.driver_needed,
                           " or later. Update the driver, or set TAILRACE_CUDA to an older toolkit (12.1 or later) and "
                           "install again.");
    return found;
  }

  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
    cudaGetLastError();
    if (status == cudaErrorNoDevice) return found;
    found.problem =
        concat("CUDA could not start: ", cudaGetErrorString(status), " (", cudaGetErrorName(status),
               "). Check the driver with nvidia-smi. A process that forked after using CUDA cannot use it.");
    return found;
  }
  found.cublas_path = find_cublas(library_folders);
  for (int index = 0; index < count; ++index) found.gpus.push_back(describe_gpu(index, driver_version, found));
  return found;
}

}  // namespace tailrace::cuda
