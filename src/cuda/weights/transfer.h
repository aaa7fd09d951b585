#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <functional>
#include <vector>

#include "base/byte_source.h"
#include "device/weights.h"

namespace tailrace::cuda {

/// Large enough for storage to stream, and small enough that pinning the ring takes no time.
inline constexpr std::size_t kTransferBytes = std::size_t{4} << 20U;

/// A range of a file to bring to a GPU.
struct Transfer {
  const ByteSource* source = nullptr;
  std::uint64_t offset = 0;
  std::size_t bytes = 0;
  int gpu = 0;
  /// Enqueues the work that moves the bytes on, from the GPU's staging memory.
  std::function<void(const std::byte* staged, cudaStream_t stream)> consume;
};

/// Reads on several threads, close to file order, while earlier reads are copied and consumed. Returns when all is
/// done.
/// Transfers of the same range share one read, and on one GPU one copy.
void run_transfers(std::vector<Transfer> transfers, const LoadProgress& progress);

}  // namespace tailrace::cuda
