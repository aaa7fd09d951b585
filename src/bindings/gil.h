#pragma once

#include <Python.h>
#include <unistd.h>

namespace tailrace::bindings {

/// Releases the GIL for its lifetime. Unlike nanobind's guard, it lets a script exit while a daemon thread is inside.
class GilRelease {
 public:
  GilRelease() = default;
  GilRelease(const GilRelease&) = delete;
  GilRelease& operator=(const GilRelease&) = delete;
  ~GilRelease() { acquire(); }

  /// On the same thread.
  template <typename Function>
  void call_with_gil(const Function& function) {
    acquire();
    try {
      function();
    } catch (...) {
      thread_ = PyEval_SaveThread();
      throw;
    }
    thread_ = PyEval_SaveThread();
  }

 private:
  void acquire() noexcept {
    try {
      PyEval_RestoreThread(thread_);
    } catch (...) {
      // Python is exiting and has begun to unwind this thread, which would abort the process in C++ frames.
      while (true) pause();
    }
  }

  PyThreadState* thread_ = PyEval_SaveThread();
};

}  // namespace tailrace::bindings
