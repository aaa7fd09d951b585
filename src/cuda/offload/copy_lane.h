#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <future>
#include <mutex>
#include <span>
#include <thread>

#include "cuda/runtime.h"
#include "device/page_copier.h"

namespace tailrace::cuda {

/// A stream for copies in one direction, with a thread that feeds it, because thousands of calls would hold up a step.
class CopyLane {
 public:
  /// The GPU must be current.
  CopyLane(int gpu, cudaMemcpyKind direction);
  CopyLane(const CopyLane&) = delete;
  CopyLane& operator=(const CopyLane&) = delete;
  /// Finishes the job under way, and drops the rest.
  ~CopyLane();

  /// Runs `job` on the lane's thread, after the earlier ones. It returns whether it succeeded.
  std::shared_future<bool> add(std::function<bool()> job);
  /// For jobs. Returns once no copy is under way, and tells whether all were made.
  bool copy(std::span<const PitchedCopy> copies) const;

 private:
  void run();
  cudaError_t enqueue(const PitchedCopy& copy) const;

  int gpu_;
  cudaMemcpyKind direction_;
  int max_pitch_ = 0;
  OwnedStream stream_ = create_stream();

  std::mutex mutex_;
  std::condition_variable woken_;
  std::deque<std::packaged_task<bool()>> jobs_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace tailrace::cuda
