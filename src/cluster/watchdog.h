#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

#include "cluster/node_options.h"

namespace tailrace {

/// Raises an alarm, once and on its own thread, when a step's work outlasts the deadline.
class Watchdog {
 public:
  Watchdog(Seconds deadline, std::function<void(const std::string& reason)> alarm);
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  ~Watchdog();

  /// Times whatever is done while it lives. One exists at a time. A null watchdog times nothing.
  class Watch {
   public:
    explicit Watch(Watchdog* watchdog) : watchdog_(watchdog) {
      if (watchdog_ != nullptr) watchdog_->set(Clock::now());
    }
    Watch(const Watch&) = delete;
    Watch& operator=(const Watch&) = delete;
    ~Watch() {
      if (watchdog_ != nullptr) watchdog_->set({});
    }

   private:
    Watchdog* watchdog_;
  };

 private:
  using Clock = std::chrono::steady_clock;

  void set(std::optional<Clock::time_point> began);
  /// False if it was told to stop first.
  bool wait_until_overdue(Seconds deadline);

  std::mutex mutex_;
  std::condition_variable stopped_;
  std::optional<Clock::time_point> began_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace tailrace
