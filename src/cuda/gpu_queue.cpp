#include "cuda/gpu_queue.h"

#include <algorithm>
#include <chrono>
#include <exception>
#include <thread>

#include "base/error.h"
#include "cuda/rows/small_copy.h"

namespace tailrace::cuda {
namespace {

/// Drafts make for many shapes of step, and each graph takes memory on the GPU.
constexpr std::size_t kMostGraphs = 128;

class QueueFence final : public Fence {
 public:
  explicit QueueFence(GpuQueue& queue) : queue_(queue) {}

  void record() override {
    queue_.select();
    check(cudaEventRecord(event_.get(), queue_.stream()), "marking a step's end");
  }

  void wait() override { queue_.wait_for(event_.get()); }

 private:
  GpuQueue& queue_;
  OwnedEvent event_ = create_event();
};

/// Whether a copy is short, of whole words, and has pinned memory at one end.
bool suits_small_copy(const void* to, const void* from, std::size_t bytes) {
  constexpr std::size_t kMostBytes = std::size_t{512} << 10U;
  const auto is_pinned = [](const void* memory) {
    cudaPointerAttributes attributes{};
    check(cudaPointerGetAttributes(&attributes, memory), "finding where memory lies");
    return attributes.type == cudaMemoryTypeHost && attributes.devicePointer == memory;
  };
  const std::uintptr_t all_bits = reinterpret_cast<std::uintptr_t>(to) | reinterpret_cast<std::uintptr_t>(from) | bytes;
  return bytes <= kMostBytes && all_bits % 4 == 0 && (is_pinned(from) || is_pinned(to));
}

}  // namespace

void GpuQueue::copy(void* to, const void* from, std::size_t bytes) {
  select();
  if (bytes > 0 && suits_small_copy(to, from, bytes)) {
    small_copy_words(launcher_, to, from, static_cast<int>(bytes / 4));
  } else if (bytes > 0) {
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream()), "copying to or from the GPU");
  }
  launcher_.separate();
}

void GpuQueue::copy_columns(const Rows& part, int first_column, const Rows& whole) {
  select();
  check(cudaMemcpy2DAsync(static_cast<float*>(whole.data) + first_column, whole.row_bytes(), part.data,
                          part.row_bytes(), part.row_bytes(), part.count, cudaMemcpyDefault, stream()),
        "joining the ranks' columns");
  launcher_.separate();
}

std::unique_ptr<Fence> GpuQueue::create_fence() {
  select();
  return std::make_unique<QueueFence>(*this);
}

void GpuQueue::wait_for(cudaEvent_t event) const {
  if (watch_links_) {
    for (watch_links_(); cudaEventQuery(event) == cudaErrorNotReady; watch_links_()) std::this_thread::yield();
    cudaGetLastError();
  }
  const cudaError_t status = cudaEventSynchronize(event);
  throw_if_failed();
  check(status, "running a step");
}

void GpuQueue::run_graph(std::uint64_t key, const std::function<void()>& enqueue) {
  select();
  throw_if_failed();
  // NCCL needs every rank to launch a CUDA graph if one does.
  if (peers_) capture(key, enqueue);
  if (!try_to_capture(key, enqueue)) return enqueue();
  Graph& graph = graphs_.at(key);
  graph.last_use = ++graph_uses_;
  launch_with_peers([&] { check(cudaGraphLaunch(graph.runnable.get(), stream()), "launching a CUDA graph"); });
  launcher_.separate();
}

void GpuQueue::launch_with_peers(const std::function<void()>& launch) {
  const bool meets = peers_ && !launcher_.is_capturing();
  launcher_.catch_up();
  if (meets) peers_->arrive();
  launch();
  if (meets) peers_->arrive();
}

void GpuQueue::capture(std::uint64_t key, const std::function<void()>& enqueue) {
  constexpr int kAttempts = 1000;
  select();
  for (int attempt = 1; !try_to_capture(key, enqueue); ++attempt) {
    if (attempt == kAttempts) {
      throw DeviceError(
          "No CUDA graph could be captured, since another thread keeps synchronising the whole GPU. Have it wait for "
          "its own stream instead.");
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

std::exception_ptr GpuQueue::record(const std::function<void()>& enqueue) {
  std::exception_ptr failure;
  launcher_.separate();
  launcher_.set_capturing(true);
  try {
    enqueue();
    launcher_.catch_up();
  } catch (...) {
    launcher_.cancel_postponed();
    failure = std::current_exception();
  }
  launcher_.set_capturing(false);
  launcher_.separate();
  return failure;
}

GraphNodes GpuQueue::build_nodes(const std::function<void()>& enqueue) {
  GraphBuilder builder;
  stream();  // So that nothing is held back, and the first kernel is planned as a capture's is.
  launcher_.set_builder(&builder);
  const std::exception_ptr failure = record(enqueue);
  launcher_.set_builder(nullptr);
  try {
    if (failure) std::rethrow_exception(failure);
  } catch (const StreamNeeded&) {
    return capture_nodes(enqueue);
  }
  return builder.finish();
}

GraphNodes GpuQueue::capture_nodes(const std::function<void()>& enqueue) {
  // Relaxed, since libraries may allocate on first use, and other threads may have engines of their own.
  check(cudaStreamBeginCapture(stream(), cudaStreamCaptureModeRelaxed), "capturing a CUDA graph");
  const std::exception_ptr failure = record(enqueue);
  cudaGraph_t graph = nullptr;
  const cudaError_t status = cudaStreamEndCapture(stream(), &graph);
  GraphNodes captured(graph, cudaGraphDestroy);
  if (status == cudaErrorStreamCaptureInvalidated) {
    cudaGetLastError();
    return {nullptr, cudaGraphDestroy};
  }
  if (failure) std::rethrow_exception(failure);
  check(status, "capturing a CUDA graph");
  return captured;
}

bool GpuQueue::try_to_capture(std::uint64_t key, const std::function<void()>& enqueue) {
  if (graphs_.contains(key)) return true;
  const GraphNodes nodes = build_nodes(enqueue);
  if (!nodes) return false;
  if (graphs_.size() == kMostGraphs) {
    graphs_.erase(std::ranges::min_element(graphs_, {}, [](const auto& entry) { return entry.second.last_use; }));
  }
  cudaGraphExec_t runnable = nullptr;
  check(cudaGraphInstantiate(&runnable, nodes.get(), 0), "instantiating a CUDA graph");
  graphs_.emplace(key, Graph{OwnedGraph(runnable, cudaGraphExecDestroy)});
  return true;
}

void GpuQueue::drain() {
  // A failure has already been reported to whoever waited.
  cudaSetDevice(gpu_);
  launcher_.cancel_postponed();
  cudaStreamSynchronize(stream_.get());
  graphs_.clear();
}

void GpuQueue::fail(const std::string& reason) {
  const std::lock_guard lock(failure_mutex_);
  if (!failure_) failure_ = reason;
}

void GpuQueue::throw_if_failed() const {
  const std::lock_guard lock(failure_mutex_);
  if (failure_) throw DeviceError(*failure_);
}

}  // namespace tailrace::cuda
