#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_map>

#include "cuda/graph_builder.h"
#include "cuda/runtime.h"
#include "device/common/barrier.h"

namespace tailrace::cuda {

/// One device's stream of work, which its ops and its communicator share.
class GpuQueue {
 public:
  /// The GPU must be current.
  GpuQueue(int gpu, const GpuLimits& limits) : gpu_(gpu), launcher_(stream_.get(), limits) {}
  GpuQueue(const GpuQueue&) = delete;
  GpuQueue& operator=(const GpuQueue&) = delete;
  ~GpuQueue() { drain(); }

  int gpu() const { return gpu_; }
  cudaStream_t stream() { return launcher_.stream(); }
  /// Whether the work so far is done. Any thread may ask.
  cudaError_t query() const { return cudaStreamQuery(stream_.get()); }
  Launcher& launcher() { return launcher_; }
  const GpuLimits& limits() const { return launcher_.limits(); }

  /// The current GPU belongs to a thread, and any thread may use the queue.
  void select() const { check(cudaSetDevice(gpu_), "selecting the GPU"); }

  /// Between any two of the host and the GPUs.
  void copy(void* to, const void* from, std::size_t bytes);
  /// Copies f32 `part` to the columns of `whole` from `first_column` on.
  void copy_columns(const Rows& part, int first_column, const Rows& whole);

  std::unique_ptr<Fence> create_fence();

  /// Captures what `enqueue` launches as a CUDA graph, without running it. Retries if the capture is invalidated.
  void capture(std::uint64_t key, const std::function<void()>& enqueue);
  /// As Device::run_graph.
  void run_graph(std::uint64_t key, const std::function<void()>& enqueue);
  /// Waits for all work, whatever becomes of it, and forgets the CUDA graphs.
  void drain();

  /// Sets the barrier shared with this process's other ranks, and what fences call while they wait. Null for none.
  void set_peers(std::shared_ptr<Barrier> peers, std::function<void()> watch_links) {
    peers_ = std::move(peers);
    watch_links_ = std::move(watch_links);
  }
  bool has_peers() const { return peers_ != nullptr; }
  /// Launches kernels that wait for other ranks' kernels. Loading a kernel or allocating can block the process's other
  /// launches until a GPU is idle, so no rank may do either while only some have launched.
  void launch_with_peers(const std::function<void()>& launch);

  /// Throws DeviceError if the work before the event failed.
  void wait_for(cudaEvent_t event) const;

  /// From now on, fences and graph launches throw DeviceError with the first reason given. Any thread may call it.
  void fail(const std::string& reason);
  void throw_if_failed() const;

 private:
  using OwnedGraph = std::unique_ptr<CUgraphExec_st, cudaError_t (*)(cudaGraphExec_t)>;

  struct Graph {
    OwnedGraph runnable;
    std::int64_t last_use = 0;
  };

  /// False if another thread invalidated the capture, which synchronising the whole GPU does.
  bool try_to_capture(std::uint64_t key, const std::function<void()>& enqueue);
  /// Captures only what needs the stream, such as cuBLASLt and NCCL. Null if that capture was invalidated.
  GraphNodes build_nodes(const std::function<void()>& enqueue);
  GraphNodes capture_nodes(const std::function<void()>& enqueue);
  /// Runs `enqueue` for a graph, and returns what it threw.
  std::exception_ptr record(const std::function<void()>& enqueue);

  int gpu_;
  OwnedStream stream_ = create_stream();
  Launcher launcher_;
  std::unordered_map<std::uint64_t, Graph> graphs_;
  std::int64_t graph_uses_ = 0;
  std::shared_ptr<Barrier> peers_;
  std::function<void()> watch_links_;
  mutable std::mutex failure_mutex_;
  std::optional<std::string> failure_;
};

/// `device` comes from create_device.
GpuQueue& queue_of(Device& device);

}  // namespace tailrace::cuda
