#include "base/thread_pool.h"

#include <gtest/gtest.h>

#include <chrono>
#include <latch>

#include "base/error.h"

namespace tailrace {
namespace {

TEST(ThreadPool, RunsEachTaskOnceAndNoTwoUnderOneThreadIndex) {
  for (const int threads : {1, 2, 7}) {
    ThreadPool pool(threads);
    std::vector<std::atomic<bool>> busy(threads);
    for (int round = 0; round < 2000; ++round) {
      std::vector<int> runs(round % 40);
      pool.for_each(static_cast<int>(runs.size()), [&](int task, int thread) {
        EXPECT_FALSE(busy.at(thread).exchange(true));
        ++runs.at(task);
        busy.at(thread) = false;
      });
      ASSERT_EQ(runs, std::vector<int>(runs.size(), 1));
    }
  }
}

// Each task waits for all the others, so this ends only if every thread wakes.
TEST(ThreadPool, WakesSleepingThreads) {
  constexpr int kThreads = 4;
  ThreadPool pool(kThreads);
  for (int round = 0; round < 10; ++round) {
    std::this_thread::sleep_for(std::chrono::milliseconds(round));
    std::latch all_begun(kThreads);
    std::vector<int> tasks_by_thread(kThreads);
    pool.for_each(kThreads, [&](int /*task*/, int thread) {
      all_begun.arrive_and_wait();
      // The caller has to sleep in turn.
      if (thread != 0) std::this_thread::sleep_for(std::chrono::milliseconds(round));
      ++tasks_by_thread[thread];
    });
    EXPECT_EQ(tasks_by_thread, std::vector<int>(kThreads, 1));
  }
}

TEST(ThreadPool, PassesOnAWorkersExceptionAndGoesOn) {
  ThreadPool pool(3);
  std::latch all_begun(3);
  const auto throw_in_workers = [&](int /*task*/, int thread) {
    all_begun.arrive_and_wait();
    if (thread != 0) throw std::range_error("from a worker");
  };
  EXPECT_THROW(pool.for_each(3, throw_in_workers), std::range_error);
  std::atomic<int> sum = 0;
  pool.for_each(100, [&](int task, int /*thread*/) { sum += task; });
  EXPECT_EQ(sum, 4950);
}

TEST(ThreadPool, RefusesACountBelowOne) { EXPECT_THROW(ThreadPool(0), InvalidArgumentError); }

}  // namespace
}  // namespace tailrace
