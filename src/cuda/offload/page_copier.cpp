#include "cuda/offload/page_copier.h"

#include <chrono>
#include <utility>

#include "cuda/attention/attention.h"
#include "cuda/offload/copy_lane.h"
#include "cuda/offload/pinnable_memory.h"

namespace tailrace::cuda {
namespace {

class LaneTransfer final : public Transfer {
 public:
  explicit LaneTransfer(std::shared_future<bool> outcome) : outcome_(std::move(outcome)) {}

  State poll() override {
    if (outcome_.wait_for(std::chrono::seconds(0)) != std::future_status::ready) return State::under_way;
    return outcome_.get() ? State::done : State::failed;
  }
  void wait() override { outcome_.wait(); }

 private:
  std::shared_future<bool> outcome_;
};

class GpuPageCopier final : public PageCopier {
 public:
  GpuPageCopier(GpuQueue& queue, std::size_t host_bytes)
      : queue_(queue),
        memory_(host_bytes),
        stores_(queue.gpu(), cudaMemcpyDeviceToHost),
        loads_(queue.gpu(), cudaMemcpyHostToDevice) {}
  // The members' destructors need their GPU.
  ~GpuPageCopier() override { cudaSetDevice(queue_.gpu()); }

  PoolLayout layout_of(const KvCache& cache) const override {
    const auto& pool = static_cast<const GpuCache&>(cache);
    const auto pitch = static_cast<std::size_t>(pool.layer(1) - pool.layer(0));
    return {pool.layer(0), pitch / pool.pages(), pool.shape().layers, pitch};
  }
  std::byte* host_memory() const override { return memory_.start(); }

  void pin(std::span<std::byte> range) override {
    // Pinning may block launches until the GPU is idle: see `GpuQueue::launch_with_peers`.
    if (queue_.has_peers()) {
      queue_.select();
      memory_.pin(range);
      return;
    }
    stores_.add([this, range] {
      memory_.pin(range);
      return true;
    });
  }

  std::unique_ptr<Transfer> store(std::vector<PitchedCopy> copies) override {
    last_store_ = start(stores_, std::move(copies), {});
    return std::make_unique<LaneTransfer>(last_store_);
  }

  std::unique_ptr<Transfer> load(std::vector<PitchedCopy> copies) override {
    return std::make_unique<LaneTransfer>(start(loads_, std::move(copies), last_store_));
  }

 private:
  std::shared_future<bool> start(CopyLane& lane, std::vector<PitchedCopy> copies, std::shared_future<bool> earlier) {
    queue_.select();
    cudaEvent_t event = nullptr;
    // The lane may wait for a whole step, so it sleeps.
    check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming | cudaEventBlockingSync), "creating an event");
    const std::shared_ptr<CUevent_st> ops_done(event, cudaEventDestroy);
    check(cudaEventRecord(event, queue_.stream()), "ordering copies after a step");
    return lane.add([&lane, ops_done, copies = std::move(copies), earlier = std::move(earlier)] {
      if (earlier.valid()) earlier.wait();
      return cudaEventSynchronize(ops_done.get()) == cudaSuccess && lane.copy(copies);
    });
  }

  GpuQueue& queue_;
  // A load may be waiting for a store, so the loads stop first, and the memory goes last.
  PinnableMemory memory_;
  CopyLane stores_;
  CopyLane loads_;
  std::shared_future<bool> last_store_;
};

}  // namespace

std::unique_ptr<PageCopier> create_page_copier(GpuQueue& queue, std::size_t host_bytes) {
  queue.select();
  return std::make_unique<GpuPageCopier>(queue, host_bytes);
}

}  // namespace tailrace::cuda
