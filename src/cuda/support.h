// What we may use of a GPU, given its driver and libraries. It needs no CUDA, so any build can test these decisions.
#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <vector>

namespace tailrace::cuda {

/// As `GpuFacts::compute_capability` counts.
inline constexpr int kHopper = 90;

struct GpuFacts {
  std::string name;
  /// Major * 10 + minor.
  int compute_capability = 0;
  int multiprocessors = 0;
  /// Whether its memory is the host's.
  bool integrated = false;
  /// As CUDA counts: 12030 is 12.3.
  int driver_version = 0;
  int build_version = 0;
  /// The compute capabilities for which this build has machine code. With 80 comes PTX.
  std::vector<int> native_code = {};
  /// As cuBLASLt counts: 120405 is 12.4.5. Asking loads the library, which is slow.
  std::function<int()> cublas_version = nullptr;
};

/// "12.3", for one of CUDA's version numbers.
std::string version_text(int version);

bool has_native_code(const GpuFacts& gpu);
/// Why no kernel can run there, and the fix. Empty if they can.
std::string code_problem(const GpuFacts& gpu);
/// Why `activations="fp8"` cannot, and the fix. Empty if it can.
std::string fp8_problem(const GpuFacts& gpu);
/// What is slower than it need be, and the fix.
std::vector<std::string> notices_for(const GpuFacts& gpu);

/// If not, our own kernels take every GEMM.
bool may_use_cublas(const GpuFacts& gpu);
/// Whether a CUDA graph can hold programmatic dependent launches.
bool may_overlap_in_graphs(const GpuFacts& gpu);

/// From what CUDA calls free, and what the host could free by dropping cached files.
std::size_t usable_bytes(const GpuFacts& gpu, std::size_t free_bytes, const std::function<std::size_t()>& host_bytes);

}  // namespace tailrace::cuda
