#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <exception>
#include <functional>
#include <memory>
#include <type_traits>
#include <unordered_set>
#include <utility>

#include "cuda/sizes/limits.h"
#include "device/common/arena.h"
#include "device/device.h"

namespace tailrace::cuda {

/// Throws OutOfMemoryError or DeviceError, naming what was being done, unless `status` is success.
void check(cudaError_t status, const char* action);

/// Memory on the current GPU.
Buffer allocate_on_gpu(std::size_t bytes);
Buffer allocate_pinned(std::size_t bytes);

using OwnedStream = std::unique_ptr<CUstream_st, cudaError_t (*)(cudaStream_t)>;
using OwnedEvent = std::unique_ptr<CUevent_st, cudaError_t (*)(cudaEvent_t)>;
OwnedStream create_stream();
OwnedEvent create_event();

struct LaunchShape {
  dim3 blocks;
  int threads = 0;
  int shared_bytes = 0;
  /// On Hopper: the blocks, along x, that run together and can reach each other's shared memory.
  int cluster_blocks = 1;
  /// See `Launcher::follows_gemm`.
  bool is_gemm = false;
};

class GraphBuilder;

/// Thrown if work that a `GraphBuilder` takes needs the stream itself, as a library does.
struct StreamNeeded : std::exception {};

/// Launches kernels on a stream. On Hopper, programmatic dependent launch lets each start while the one before it
/// still runs, so every kernel must call `wait_for_inputs` before it writes anything, or reads what an earlier kernel
/// wrote.
class Launcher {
 public:
  Launcher(cudaStream_t stream, const GpuLimits& limits) : stream_(stream), limits_(limits) {}

  /// For work that follows all the launches so far.
  cudaStream_t stream() {
    if (builder_ != nullptr) throw StreamNeeded();
    catch_up();
    last_was_gemm_ = false;
    return stream_;
  }
  const GpuLimits& limits() const { return limits_; }

  template <typename Arguments>
  void launch(void (*kernel)(Arguments), const LaunchShape& shape, const std::type_identity_t<Arguments>& arguments) {
    launch_untyped(reinterpret_cast<const void*>(kernel), shape, &arguments);
  }

  /// The next kernel starts only when all earlier work is complete, so it and those after it may read that work's
  /// results without waiting.
  void separate() {
    catch_up();
    overlap_next_ = false;
  }

  /// Whether the next kernel will start beside a tiled GEMM, and not a small kernel. Only speed may depend on this.
  bool follows_gemm() const { return last_was_gemm_ && !postponed_; }

  /// Whether launches go into a CUDA graph.
  bool is_capturing() const { return is_capturing_; }
  void set_capturing(bool is_capturing) { is_capturing_ = is_capturing; }
  /// Unless it is null, launches go to it and not to the stream.
  void set_builder(GraphBuilder* builder) { builder_ = builder; }

  /// Holds back `launch` until other work needs the stream, so that the next op may fuse it with its own first kernel.
  void postpone(std::function<void()> launch) {
    catch_up();
    postponed_ = std::move(launch);
  }
  bool has_postponed() const { return postponed_ != nullptr; }
  void cancel_postponed() { postponed_ = nullptr; }
  void catch_up() {
    if (postponed_) std::exchange(postponed_, nullptr)();
  }

 private:
  void launch_untyped(const void* kernel, const LaunchShape& shape, const void* arguments);

  cudaStream_t stream_;
  GpuLimits limits_;
  bool overlap_next_ = false;
  bool last_was_gemm_ = false;
  bool is_capturing_ = false;
  GraphBuilder* builder_ = nullptr;
  std::function<void()> postponed_;
  std::unordered_set<const void*> configured_kernels_;
};

}  // namespace tailrace::cuda
