// What the bindings of both engines share.
#pragma once

#include <unistd.h>

#include <memory>

#include "bindings/conversions.h"
#include "bindings/gil.h"
#include "device/weights.h"

namespace tailrace::bindings {

/// A forked child has an engine's memory but none of its threads, so destroying the engine there would hang.
template <typename Owned>
class InProcess {
 public:
  explicit InProcess(std::unique_ptr<Owned> engine) : engine_(engine.release()) {}
  InProcess(const InProcess&) = delete;
  InProcess& operator=(const InProcess&) = delete;
  ~InProcess() {
    if (getpid() == process_) delete engine_;
  }

  Owned* operator->() const { return engine_; }

 private:
  Owned* engine_;
  pid_t process_ = getpid();
};

/// Also lets Ctrl-C through.
inline LoadProgress report_to(nb::handle progress, GilRelease& released) {
  return [progress, &released](std::uint64_t bytes_read, std::uint64_t bytes_in_all) {
    released.call_with_gil([&] {
      if (PyErr_CheckSignals() != 0) throw nb::python_error();
      if (!progress.is_none()) progress(bytes_read, bytes_in_all);
    });
  };
}

}  // namespace tailrace::bindings
