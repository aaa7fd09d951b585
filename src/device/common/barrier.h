#pragma once

#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <optional>
#include <string>

#include "base/error.h"

namespace tailrace {

/// Where the threads of one process's ranks wait for each other, again and again.
class Barrier {
 public:
  explicit Barrier(int ranks) : ranks_(ranks) {}

  /// Returns once every rank has arrived. Throws DeviceError if the barrier is aborted before then.
  void arrive() {
    std::unique_lock lock(mutex_);
    const std::uint64_t round = round_;
    if (!fault_ && ++arrived_ == ranks_) {
      arrived_ = 0;
      ++round_;
      changed_.notify_all();
    }
    changed_.wait(lock, [&] { return round_ != round || fault_; });
    if (round_ == round) throw DeviceError(*fault_);
  }

  void throw_if_aborted() {
    const std::lock_guard lock(mutex_);
    if (fault_) throw DeviceError(*fault_);
  }

  void abort(const std::string& reason) {
    const std::lock_guard lock(mutex_);
    if (!fault_) fault_ = reason;
    changed_.notify_all();
  }

 private:
  const int ranks_;
  std::mutex mutex_;
  std::condition_variable changed_;
  int arrived_ = 0;
  std::uint64_t round_ = 0;
  std::optional<std::string> fault_;
};

}  // namespace tailrace
