#pragma once

#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <span>
#include <thread>

#include "base/file_watch.h"
#include "engine/engine.h"
#include "engine/pooling/pooling_rank.h"

namespace tailrace {

/// A model that gives a vector for each text, on its devices and with the threads that run it. Its functions are as
/// `Engine`'s. A decoder's ranks share each step. An encoder is small, so each of its ranks takes steps of its own.
class PoolingEngine {
 public:
  static std::unique_ptr<PoolingEngine> open(const std::filesystem::path& folder, const EngineOptions& options,
                                             const PoolingRecipe& recipe, const LoadProgress& progress);

  PoolingEngine(const PoolingModel& model, const PoolingRecipe& recipe, ChosenDevices chosen,
                const EngineOptions& options, const LoadProgress& progress);
  PoolingEngine(const PoolingEngine&) = delete;
  PoolingEngine& operator=(const PoolingEngine&) = delete;
  ~PoolingEngine() { close(); }

  const EngineInfo& info() const { return info_; }
  /// Of a text's vector.
  int width() const { return width_; }
  /// It counts texts as running and waiting.
  EngineStats stats() const;
  std::map<int, std::int64_t> step_sizes() const;

  /// Each ends with exactly one update.
  std::vector<RequestId> submit(std::vector<PoolingRequest> requests);
  void cancel(RequestId id);
  std::vector<Update> poll(std::chrono::duration<double> timeout) { return outbox_.take_all(timeout); }
  void close();

 private:
  void check(const PoolingRequest& request) const;
  /// The thread of the ranks that share steps.
  void run(int first_rank, int rank_count);
  /// Empty if it is time to collect or to stop.
  PoolingStep next_step(bool may_wait);
  void deliver(const PoolingStep& step, const float* vectors);
  void fail(const std::string& reason);
  /// With the mutex held. A null message aborts them.
  void end_all(const std::string* message);

  EngineInfo info_;
  int width_;
  Outbox outbox_;
  // Each part is ahead of those that use it.
  std::shared_ptr<FileWatch> files_ = FileWatch::current();
  ChosenDevices chosen_;
  std::deque<PoolingRank> ranks_;
  std::mutex closing_;

  // The mutex guards these.
  mutable std::mutex mutex_;
  std::condition_variable woken_;
  TextQueue queue_{{}};
  /// Those that have not ended.
  std::map<RequestId, std::shared_ptr<PoolingJob>> jobs_;
  RequestId next_id_ = 0;
  bool stopping_ = false;
  EngineStats stats_;
  std::map<int, std::int64_t> step_sizes_;

  std::vector<std::thread> threads_;
};

}  // namespace tailrace
