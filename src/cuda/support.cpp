#include "cuda/support.h"

#include <algorithm>

#include "base/error.h"

namespace tailrace::cuda {
namespace {

constexpr int kAmpere = 80;
constexpr int kAda = 89;
/// An H100 PCIe's. An H20 has 78.
constexpr int kFewestOfWholeHoppers = 114;

constexpr int kCublasWithFp8OnAda = 120103;
constexpr int kCublasWithoutTrap = 120405;
constexpr int kDriverWithOverlapInGraphs = 12030;

constexpr const char* kNewerCublas = "Run `pip install --upgrade nvidia-cublas-cu12`.";

std::string capability_text(const GpuFacts& gpu) {
  return concat(gpu.compute_capability / 10, ".", gpu.compute_capability % 10);
}

std::string how_to_build_natively(const GpuFacts& gpu) {
  return concat("install again with a CUDA toolkit that knows this GPU, and TAILRACE_CUDA_ARCHS=",
                gpu.compute_capability, " (with any other GPU's, after a comma) if the build cannot see it.");
}

}  // namespace

std::string version_text(int version) { return concat(version / 1000, ".", version % 1000 / 10); }

// Machine code runs on later GPUs of its own major version.
bool has_native_code(const GpuFacts& gpu) {
  return std::ranges::any_of(gpu.native_code, [&](int built) {
    return built / 10 == gpu.compute_capability / 10 && built <= gpu.compute_capability;
  });
}

std::string code_problem(const GpuFacts& gpu) {
  if (gpu.compute_capability < kAmpere) {
    return concat("Its compute capability is ", capability_text(gpu),
                  ", and the kernels need 8.0 (Ampere) or later. Use another GPU, or device='cpu'.");
  }
  if (has_native_code(gpu)) return "";
  if (std::ranges::count(gpu.native_code, kAmpere) == 0) {
    return concat("This build has no code for compute capability ", capability_text(gpu), ". To add it, ",
                  how_to_build_natively(gpu));
  }
  if (gpu.driver_version >= gpu.build_version) return "";
  return concat("This build has no machine code for compute capability ", capability_text(gpu),
                ", and a driver for CUDA ", version_text(gpu.driver_version), " cannot compile the PTX of CUDA ",
                version_text(gpu.build_version), ". Update the driver, or ", how_to_build_natively(gpu));
}

std::string fp8_problem(const GpuFacts& gpu) {
  if (gpu.compute_capability < kAda) {
    return "this GPU has no FP8, which came with Ada and Hopper. Leave activations unset.";
  }
  if (gpu.compute_capability == kAda && gpu.cublas_version() < kCublasWithFp8OnAda) {
    return concat("cuBLASLt has FP8 on Ada only from CUDA 12.1 update 1. ", kNewerCublas);
  }
  if (!may_use_cublas(gpu)) return concat("on this GPU that needs the cuBLASLt of CUDA 12.4 update 1. ", kNewerCublas);
  return "";
}

std::vector<std::string> notices_for(const GpuFacts& gpu) {
  std::vector<std::string> notices;
  if (!has_native_code(gpu)) {
    notices.push_back(concat("This build has no machine code for the ", gpu.name,
                             ", so the driver compiles its PTX, which slows the first start. To avoid that, ",
                             how_to_build_natively(gpu)));
  }
  if (!may_use_cublas(gpu)) {
    notices.push_back(concat("Before CUDA 12.4 update 1, cuBLASLt can crash on the ", gpu.name,
                             ", so Tailrace's own kernels take its place and long prompts may be slower. ",
                             kNewerCublas));
  }
  return notices;
}

// Older releases divide by zero, and so raise SIGFPE, while choosing a kernel for a GPU with few multiprocessors.
bool may_use_cublas(const GpuFacts& gpu) {
  const bool is_small_hopper = gpu.compute_capability == kHopper && gpu.multiprocessors < kFewestOfWholeHoppers;
  const bool is_at_risk = is_small_hopper || gpu.name.find("MIG") != std::string::npos;
  return !is_at_risk || gpu.cublas_version() >= kCublasWithoutTrap;
}

bool may_overlap_in_graphs(const GpuFacts& gpu) { return gpu.driver_version >= kDriverWithOverlapInGraphs; }

std::size_t usable_bytes(const GpuFacts& gpu, std::size_t free_bytes, const std::function<std::size_t()>& host_bytes) {
  return gpu.integrated ? host_bytes() : free_bytes;
}

}  // namespace tailrace::cuda
