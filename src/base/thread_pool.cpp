#include "base/thread_pool.h"

#include <chrono>
#include <system_error>
#include <utility>

#include "base/error.h"

namespace tailrace {
namespace {

// Long enough to bridge the gaps between one step's ops, short enough that an idle engine costs nothing.
constexpr std::chrono::microseconds kSpinTime{200};
constexpr int kSpinsBetweenYields = 64;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

template <typename Condition>
void ThreadPool::Signal::wait_until(const Condition& holds) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int spin = 0; spin < kSpinsBetweenYields; ++spin) {
      if (holds()) return;
      relax();
    }
    // The thread that we wait for may need this very core.
    std::this_thread::yield();
  } while (std::chrono::steady_clock::now() < deadline);

  std::unique_lock lock(mutex_);
  ++sleepers_;
  changed_.wait(lock, holds);
  --sleepers_;
}

void ThreadPool::Signal::notify() {
  if (sleepers_ == 0) return;
  const std::lock_guard lock(mutex_);
  changed_.notify_all();
}

ThreadPool::ThreadPool(int threads) {
  if (threads < 1) throw InvalidArgumentError(concat("The thread count must be at least 1, but is ", threads, "."));
  try {
    for (int thread = 1; thread < threads; ++thread) {
      workers_.emplace_back([this, thread] {
        while (!stopping_) {
          run_unclaimed_tasks(thread);
          work_ready_.wait_until([this] { return unclaimed_ > 0 || stopping_; });
        }
      });
    }
  } catch (const std::system_error& error) {
    stop();
    throw InvalidArgumentError(concat("The system started only ", this->threads(), " of ", threads, " threads (",
                                      error.what(), "). Ask for fewer."));
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  stopping_ = true;
  work_ready_.notify();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::run(const Job& job) {
  if (job.tasks <= 1 || workers_.empty()) {
    for (int task = 0; task < job.tasks; ++task) job.call(job.body, task, 0);
    return;
  }
  job_ = job;
  unfinished_ = job.tasks;
  unclaimed_ = job.tasks;
  work_ready_.notify();
  run_unclaimed_tasks(0);
  work_done_.wait_until([this] { return unfinished_ == 0; });
  if (failed_.exchange(false)) std::rethrow_exception(std::exchange(failure_, nullptr));
}

void ThreadPool::run_unclaimed_tasks(int thread) {
  for (int left = unclaimed_; left > 0; left = unclaimed_) {
    if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
    try {
      if (!failed_) job_.call(job_.body, job_.tasks - left, thread);
    } catch (...) {
      if (!failed_.exchange(true)) failure_ = std::current_exception();
    }
    if (--unfinished_ == 0) work_done_.notify();
  }
}

}  // namespace tailrace
