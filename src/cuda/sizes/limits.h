#pragma once

#include <algorithm>

namespace tailrace::cuda {

/// What kernels may count on, under the chosen kernel path.
struct GpuLimits {
  int multiprocessors = 0;
  int block_shared_bytes = 0;
  int multiprocessor_shared_bytes = 0;
  /// The sm90 path: wgmma, TMA and programmatic dependent launch.
  bool hopper = false;
  /// As in cuda/support.h.
  bool cublas = true;
  bool overlaps_in_graphs = true;

  /// The shared memory that each of `blocks` blocks can have if they are to share a multiprocessor.
  int shared_bytes_each(int blocks) const {
    constexpr int kReservedByDriver = 1024;
    return std::min(block_shared_bytes, multiprocessor_shared_bytes / blocks - kReservedByDriver);
  }
};

}  // namespace tailrace::cuda
