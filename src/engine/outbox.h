#pragma once

#include <chrono>
#include <condition_variable>
#include <map>
#include <mutex>
#include <unordered_set>
#include <vector>

#include "engine/request.h"

namespace tailrace {

/// Updates on their way to readers, merged into one for each request. Safe to use from many threads.
class Outbox {
 public:
  /// Empties `updates`, and wakes readers once for them all.
  void post(std::vector<Update>& updates);
  /// From now on `take_all` never waits.
  void close();

  /// In order of request. Empty after the timeout.
  std::vector<Update> take_all(std::chrono::duration<double> timeout);
  /// Waits for a request whose last update has not been taken.
  Update take(RequestId id);
  /// Drops the updates, present and to come, of a request whose last has not been taken.
  void ignore(RequestId id);

 private:
  std::mutex mutex_;
  std::condition_variable posted_;
  std::map<RequestId, Update> updates_;
  std::unordered_set<RequestId> ignored_;
  bool closed_ = false;
};

}  // namespace tailrace
