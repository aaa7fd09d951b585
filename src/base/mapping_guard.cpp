#include "base/mapping_guard.h"

#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdint>
#include <mutex>

namespace tailrace {

/// Reused but never freed, so that the handler can walk the list without a lock.
struct MappingGuard::Range {
  std::atomic<void*> start = nullptr;
  std::atomic<std::size_t> bytes = 0;
  std::atomic<bool> has_failed = false;
  Range* next = nullptr;
};

namespace {

/// A handler that ours displaced. Never freed either.
struct Displaced {
  struct sigaction action;
  const Displaced* earlier;
};

/// The process's state. The handler reads only the atomics.
struct Guards {
  std::mutex mutex;
  std::atomic<MappingGuard::Range*> ranges = nullptr;
  std::atomic<const Displaced*> displaced = nullptr;
  /// The handler that a signal was last passed to, until it returns.
  std::atomic<const Displaced*> called = nullptr;
  std::atomic<void*> unmended_address = nullptr;
  std::atomic<int> unmended_count = 0;
};

constinit Guards guards;  // NOLINT(cppcoreguidelines-avoid-non-const-global-variables)

/// Marks a `siginfo_t` that has been here before.
constexpr int kPassedOn = 0x7461696c;
/// A fault that comes back this often is one that the host's handler does not mend.
constexpr int kMostRepeats = 1000;

bool blank_mapping_at(const void* address) {
  for (MappingGuard::Range* range = guards.ranges; range != nullptr; range = range->next) {
    void* start = range->start;
    const std::uintptr_t offset = reinterpret_cast<std::uintptr_t>(address) - reinterpret_cast<std::uintptr_t>(start);
    if (start == nullptr || offset >= range->bytes || start != range->start) continue;
    range->has_failed = true;
    return ::mmap(start, range->bytes, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == start;
  }
  return false;
}

/// A handler that was installed over ours hands back what it declines, by a call or, as faulthandler does, by raising
/// it again. The handler before it is next.
void pass_on(int signal, siginfo_t* info, void* context) {
  const bool is_fault = info->si_code > 0;
  const Displaced* called = guards.called;
  const bool handed_back = info->si_errno == kPassedOn || (info->si_code == SI_TKILL && info->si_pid == ::getpid());
  const Displaced* next = called != nullptr && handed_back ? called->earlier : guards.displaced.load();
  if (next != nullptr && next->action.sa_handler == SIG_IGN && !is_fault) return;
  if (next == nullptr || next->action.sa_handler == SIG_DFL || next->action.sa_handler == SIG_IGN ||
      guards.unmended_count > kMostRepeats) {
    static_cast<void>(std::signal(signal, SIG_DFL));
    static_cast<void>(std::raise(signal));
    return;
  }
  guards.called = next;
  info->si_errno = kPassedOn;
  if ((next->action.sa_flags & SA_SIGINFO) != 0) {
    next->action.sa_sigaction(signal, info, context);
  } else {
    next->action.sa_handler(signal);
  }
  guards.called = nullptr;
  const bool repeats = is_fault && guards.unmended_address.exchange(info->si_addr) == info->si_addr;
  guards.unmended_count = repeats ? guards.unmended_count + 1 : 0;
}

void on_bus_error(int signal, siginfo_t* info, void* context) {
  const int saved = errno;
  if (info->si_code <= 0 || !blank_mapping_at(info->si_addr)) pass_on(signal, info, context);
  errno = saved;
}

}  // namespace

MappingGuard::MappingGuard(void* start, std::size_t bytes) {
  take_first_place();
  const std::lock_guard lock(guards.mutex);
  range_ = guards.ranges;
  while (range_ != nullptr && range_->start != nullptr) range_ = range_->next;
  if (range_ == nullptr) guards.ranges = range_ = new Range{.next = guards.ranges};
  range_->has_failed = false;
  range_->bytes = bytes;
  range_->start = start;
}

MappingGuard::~MappingGuard() { range_->start = nullptr; }

bool MappingGuard::has_failed() const { return range_->has_failed; }

void MappingGuard::take_first_place() {
  struct sigaction found {};
  ::sigaction(SIGBUS, nullptr, &found);
  if (found.sa_sigaction == on_bus_error) return;
  const std::lock_guard lock(guards.mutex);
  struct sigaction ours {};
  ours.sa_sigaction = on_bus_error;
  ours.sa_flags = SA_SIGINFO | SA_NODEFER | SA_ONSTACK;
  ::sigaction(SIGBUS, &ours, &found);
  if (found.sa_sigaction != on_bus_error) guards.displaced = new Displaced{found, guards.displaced};
}

}  // namespace tailrace
