#pragma once

#include <atomic>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

namespace tailrace {

/// Runs loops over several threads, the caller's among them. Idle threads spin briefly, then sleep.
/// One thread at a time may use a pool, and a task must not use it.
class ThreadPool {
 public:
  /// Throws InvalidArgumentError if `threads` is not positive or the system cannot start that many.
  explicit ThreadPool(int threads);
  ~ThreadPool();
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;

  int threads() const { return static_cast<int>(workers_.size()) + 1; }

  /// Calls `body(task, thread)` for each task in [0, tasks), handed out in order, and returns when all are done.
  /// `thread` is below `threads()`, and no two running tasks share one. After a task throws, those not yet begun are
  /// skipped and the caller gets the first exception.
  template <typename Body>
  void for_each(int tasks, const Body& body) {
    run({tasks, &body,
         [](const void* erased, int task, int thread) { (*static_cast<const Body*>(erased))(task, thread); }});
  }

 private:
  struct Job {
    int tasks = 0;
    const void* body = nullptr;
    void (*call)(const void* body, int task, int thread) = nullptr;
  };

  /// Where threads wait for a condition on sequentially consistent atomics.
  class Signal {
   public:
    template <typename Condition>
    void wait_until(const Condition& holds);
    /// Call it after making the condition true.
    void notify();

   private:
    std::atomic<int> sleepers_ = 0;
    std::mutex mutex_;
    std::condition_variable changed_;
  };

  void run(const Job& job);
  void run_unclaimed_tasks(int thread);
  void stop();

  // A thread reads the job only while it holds one of its tasks, so the caller never waits for a thread to wake.
  Job job_;
  std::atomic<int> unclaimed_ = 0;
  std::atomic<int> unfinished_ = 0;
  std::atomic<bool> failed_ = false;
  std::atomic<bool> stopping_ = false;
  std::exception_ptr failure_;
  Signal work_ready_;
  Signal work_done_;
  std::vector<std::thread> workers_;
};

}  // namespace tailrace
