#pragma once

#include <array>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

#include "engine/requests/request.h"
#include "engine/worker/rank.h"

namespace tailrace {

using FaultHandler = std::function<void(const std::string& fault)>;

/// The thread of a rank above 0, which runs the steps that it is given and reports nothing but a fault.
class Worker {
 public:
  /// The rank has allocated, and outlives the worker.
  Worker(Rank& rank, FaultHandler on_fault);
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  /// Finishes the steps given, unless the rank has failed.
  ~Worker();

  void add(std::shared_ptr<const StepInputs> step);
  /// They start before the next step.
  void add(std::shared_ptr<SharedTransfers> transfers);
  /// Those of the last step, if it has any.
  void add(std::shared_ptr<const TokenMask> masks);

 private:
  /// What the device may be reading for one step.
  struct Slot {
    Buffer inputs;
    std::unique_ptr<Fence> fence;
    std::shared_ptr<const StepInputs> step;
  };

  /// One of the two is null.
  struct Task {
    std::shared_ptr<const StepInputs> step;
    std::shared_ptr<SharedTransfers> transfers;
  };

  void add(Task task);
  void run();
  std::optional<Task> next_task();
  std::shared_ptr<const TokenMask> next_masks();
  void launch(std::shared_ptr<const StepInputs> step);
  void finish_oldest();

  Rank& rank_;
  FaultHandler on_fault_;
  std::array<Slot, 2> slots_;
  std::size_t launched_ = 0;
  std::size_t finished_ = 0;

  std::mutex mutex_;
  std::condition_variable woken_;
  std::deque<Task> tasks_;
  std::deque<std::shared_ptr<const TokenMask>> masks_;
  bool stopping_ = false;

  std::thread thread_;
};

}  // namespace tailrace
