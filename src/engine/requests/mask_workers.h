#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "engine/requests/request.h"

namespace tailrace {

/// One request's place in its grammar. One task at a time has it.
struct GrammarState {
  std::shared_ptr<const Grammar> start;
  /// Null until the first token, so that a request that waits costs nothing.
  std::unique_ptr<Grammar> own{};
};

struct MaskTask {
  RequestId request = 0;
  std::shared_ptr<GrammarState> state;
  /// Those of one step. With none, the request has ended, and the task only frees the state, which can take a while.
  std::vector<std::int32_t> tokens{};
  /// A mask is also made after each of these, for as long as the grammar allows them and the time lasts.
  std::vector<std::int32_t> drafts{};
  std::chrono::duration<double> time_for_drafts{};
  /// It then lets the others go first.
  bool was_slow = false;
  std::chrono::steady_clock::time_point asked = std::chrono::steady_clock::now();
};

struct MadeMask {
  RequestId request = 0;
  /// The next draw's, and then those after drafts. Empty if nothing may follow, or after an error.
  std::vector<TokenMask> masks{};
  ErrorCode error = ErrorCode::none;
  std::string error_message{};
  std::chrono::steady_clock::duration took{};
};

/// The threads that make masks while the device runs a step's layers. There are none until a task comes.
class MaskWorkers {
 public:
  /// `deliver` is called on those threads.
  explicit MaskWorkers(std::function<void(MadeMask)> deliver);
  MaskWorkers(const MaskWorkers&) = delete;
  MaskWorkers& operator=(const MaskWorkers&) = delete;
  /// Waits for the masks that have been begun.
  ~MaskWorkers();

  /// Empties `tasks`. Even with none, it adds threads in place of those that slow masks hold, if other tasks wait.
  void start(std::vector<MaskTask>& tasks);

 private:
  struct Thread {
    std::thread thread;
    std::optional<std::chrono::steady_clock::time_point> busy_since;
  };

  void run(Thread& self);

  std::function<void(MadeMask)> deliver_;
  std::size_t usual_threads_ = 0;
  std::mutex mutex_;
  std::condition_variable woken_;
  std::deque<MaskTask> tasks_;
  std::list<Thread> workers_;
  bool stopping_ = false;
};

}  // namespace tailrace
