#pragma once

#include <chrono>
#include <condition_variable>
#include <map>
#include <mutex>
#include <unordered_set>
#include <vector>

#include "engine/requests/request.h"

namespace tailrace {

/// Updates on their way to readers, merged into one for each request. Safe to use from many threads.
class Outbox {
 public:
  /// Empties `updates`, and wakes readers once for them all.
  void post(std::vector<Update>& updates);
  /// From now on `take_all` never waits.
  void close();

  /// Empty after the timeout. If `most_listed` is not 0, updates with lists of likeliest tokens come only up to about
  /// that many entries, in turns, and the rest of them in later calls.
  std::vector<Update> take_all(std::chrono::duration<double> timeout, std::size_t most_listed = 0);
  /// Waits for a request whose last update has not been taken.
  Update take(RequestId id);
  /// Drops the updates, present and to come, of a request whose last has not been taken.
  void ignore(RequestId id);

 private:
  void take_from_backlog(std::size_t most_listed, std::vector<Update>& updates);

  std::mutex mutex_;
  std::condition_variable posted_;
  std::map<RequestId, Update> updates_;
  std::unordered_set<RequestId> ignored_;
  bool closed_ = false;

  // Apart, so that cutting up long updates never holds up `post`.
  std::mutex reader_mutex_;
  std::map<RequestId, Update> backlog_;
  RequestId next_in_backlog_ = 0;
};

}  // namespace tailrace
