#pragma once

#include <chrono>
#include <future>
#include <memory>
#include <mutex>
#include <optional>

#include "cuda/gpu_queue.h"
#include "cuda/ranks/nccl_library.h"

namespace tailrace::cuda {

/// One rank's NCCL communicator, which any thread can cut.
class NcclLink {
 public:
  /// How long NCCL gets to connect, or to finish a call's work on the host.
  static constexpr std::chrono::seconds kPatience{60};

  /// All the process's links share `peers`.
  NcclLink(std::shared_ptr<const Nccl> nccl, GpuQueue& queue, std::shared_ptr<Barrier> peers);
  NcclLink(const NcclLink&) = delete;
  NcclLink& operator=(const NcclLink&) = delete;
  ~NcclLink();

  const Nccl& nccl() const { return *nccl_; }
  GpuQueue& queue() const { return queue_; }

  /// Returns once every rank has called it.
  void connect(const Nccl::Id& id, int rank, int ranks);

  /// Makes the calls in `enqueue` as one group, and returns once they are on the stream.
  void call(const std::function<Nccl::Status(Nccl::Comm*)>& enqueue);

  /// Waits for the stream, for kPatience at most.
  void finish_work();

  /// Ends any kernel that waits for another rank. From then on, calls throw DeviceError with the first reason.
  void cut(const std::string& reason);

 private:
  /// NCCL tells of a broken link only when asked, and its kernels wait for ever meanwhile.
  void cut_if_broken();
  Nccl::Status state() const;
  /// Polls until the status is no longer "in progress", and throws unless it is then success.
  void settle(Nccl::Status status, const char* action, const std::function<Nccl::Status()>& poll);
  void throw_if_cut();

  std::shared_ptr<const Nccl> nccl_;
  GpuQueue& queue_;
  std::shared_ptr<Barrier> peers_;
  /// Held while `comm_` is in use.
  std::timed_mutex in_use_;
  Nccl::Comm* comm_ = nullptr;
  std::mutex cut_mutex_;
  std::optional<std::string> cut_reason_;
  std::future<void> aborting_;
};

}  // namespace tailrace::cuda
