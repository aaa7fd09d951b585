#include "cluster/watchdog.h"

#include <utility>

#include "base/error.h"

namespace tailrace {
namespace {

constexpr Seconds kOverslept(5);

}  // namespace

Watchdog::Watchdog(Seconds deadline, std::function<void(const std::string& reason)> alarm)
    : thread_([this, deadline, alarm = std::move(alarm)] {
        if (!wait_until_overdue(deadline)) return;
        alarm(concat("A step did not end within ", deadline.count(), " s (TAILRACE_STEP_TIMEOUT): a rank has stalled, ",
                     "or a link between ranks is down."));
      }) {}

Watchdog::~Watchdog() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  stopped_.notify_one();
  thread_.join();
}

void Watchdog::set(std::optional<Clock::time_point> began) {
  const std::lock_guard lock(mutex_);
  began_ = began;
}

// A step never wakes this thread: one that begins during a sleep is due after it.
bool Watchdog::wait_until_overdue(Seconds deadline) {
  std::unique_lock lock(mutex_);
  while (!stopping_) {
    const Seconds left = began_ ? deadline - Seconds(Clock::now() - *began_) : deadline;
    if (left <= Seconds::zero()) return true;
    const auto due = Clock::now() + left;
    stopped_.wait_for(lock, left);
    // Waking this late means that the whole process was stopped, as by Ctrl-Z, which is not the step's doing.
    if (began_ && Clock::now() - due > kOverslept) began_ = Clock::now();
  }
  return false;
}

}  // namespace tailrace
