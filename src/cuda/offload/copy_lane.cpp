#include "cuda/offload/copy_lane.h"

#include <algorithm>
#include <utility>

namespace tailrace::cuda {
namespace {

/// The lane lets its stream drain after this much, since a step's own copies may queue behind it for the DMA engine.
constexpr std::size_t kBurstBytes = std::size_t{128} << 20U;

}  // namespace

CopyLane::CopyLane(int gpu, cudaMemcpyKind direction) : gpu_(gpu), direction_(direction) {
  check(cudaDeviceGetAttribute(&max_pitch_, cudaDevAttrMaxPitch, gpu), "reading the GPU's limits");
  thread_ = std::thread([this] { run(); });
}

CopyLane::~CopyLane() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  woken_.notify_one();
  thread_.join();
}

std::shared_future<bool> CopyLane::add(std::function<bool()> job) {
  const std::lock_guard lock(mutex_);
  woken_.notify_one();
  return jobs_.emplace_back(std::move(job)).get_future().share();
}

void CopyLane::run() {
  // If either call fails, so do the copies.
  cudaSetDevice(gpu_);
  // Another library's graph capture must not forbid this thread's calls.
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cudaThreadExchangeStreamCaptureMode(&mode);
  for (;;) {
    std::unique_lock lock(mutex_);
    woken_.wait(lock, [this] { return stopping_ || !jobs_.empty(); });
    if (stopping_) return;
    std::packaged_task<bool()> job = std::move(jobs_.front());
    jobs_.pop_front();
    lock.unlock();
    job();
  }
}

bool CopyLane::copy(std::span<const PitchedCopy> copies) const {
  cudaError_t status = cudaSuccess;
  std::size_t burst = 0;
  for (const PitchedCopy& copy : copies) {
    status = enqueue(copy);
    burst += copy.width * copy.height;
    if (status == cudaSuccess && burst >= kBurstBytes) {
      status = cudaStreamSynchronize(stream_.get());
      burst = 0;
    }
    if (status != cudaSuccess) break;
  }
  return cudaStreamSynchronize(stream_.get()) == cudaSuccess && status == cudaSuccess;
}

cudaError_t CopyLane::enqueue(const PitchedCopy& copy) const {
  if (copy.height > 1 && std::cmp_less_equal(std::max(copy.to_pitch, copy.from_pitch), max_pitch_)) {
    return cudaMemcpy2DAsync(copy.to, copy.to_pitch, copy.from, copy.from_pitch, copy.width, copy.height, direction_,
                             stream_.get());
  }
  // A large cache's layers lie further apart than a 2D copy allows.
  cudaError_t status = cudaSuccess;
  for (int row = 0; row < copy.height && status == cudaSuccess; ++row) {
    status = cudaMemcpyAsync(copy.to + row * copy.to_pitch, copy.from + row * copy.from_pitch, copy.width, direction_,
                             stream_.get());
  }
  return status;
}

}  // namespace tailrace::cuda
