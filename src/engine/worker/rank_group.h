#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "backends/device_choice.h"
#include "base/file_watch.h"
#include "engine/nodes/peers.h"
#include "engine/worker/rank.h"
#include "engine/worker/worker.h"

namespace tailrace {

/// This process's ranks of one model. Those above 0 have threads of their own; rank 0 runs on its step loop's.
class RankGroup {
 public:
  /// Allocates and reads nothing. Throws CheckpointError for a shape that the devices cannot run.
  RankGroup(const Model& model, ChosenDevices chosen);
  RankGroup(const RankGroup&) = delete;
  RankGroup& operator=(const RankGroup&) = delete;

  /// One for each rank here. Their `step_bytes` serve until the first `replace` or `sleep`.
  const std::vector<MemoryFacts>& facts() const { return facts_; }
  /// Changes nothing.
  MemoryPlan plan(const EngineOptions& options, const Peers& peers = {}) const;
  /// Reads the weights and allocates. Either function may be null; `on_fault` hears of the first `abort`.
  void load(const MemoryPlan& plan, const LoadProgress& progress, FaultHandler on_fault = nullptr);

  // These come between steps, and stop the workers. No step may follow until `allocate` has succeeded.

  /// Loads another model of the same shapes. If that fails, the old one stays, but for what `reread` has overwritten.
  /// `continues` is as in `Rank::switch_over`.
  void replace(const Model& model, Reread reread, bool continues = false);
  void sleep(bool keeps_weights);
  /// Allocates what steps need, if they lack it. With `forgets`, for a new scheduler.
  void allocate(bool forgets);

  bool is_cpu() const { return chosen_.is_cpu; }
  /// In all processes.
  int ranks() const { return chosen_.communicators.ranks.front()->ranks(); }
  /// Watches the files that the ranks' weights are mapped from: on a GPU, none.
  FileWatch& files() const { return *files_; }
  Rank& first() { return *ranks_.front(); }

  /// Queues a step for the ranks above 0. Throws DeviceError after a fault.
  void send_to_workers(const std::shared_ptr<const StepInputs>& step);
  /// Gives them the masks of that step, if it has any.
  void send_to_workers(const std::shared_ptr<const TokenMask>& masks);
  /// Queues transfers for them, ahead of the next step.
  void send_to_workers(const std::shared_ptr<SharedTransfers>& transfers);
  /// Returns once they have finished or failed. No step may follow.
  void stop() { workers_.clear(); }

  // Any thread may call these two.

  /// Makes every rank's steps fail. A rank's own failure does so too.
  void abort(const std::string& reason);
  /// The first reason, or empty.
  std::string fault() const;

 private:
  void load_ranks(const LoadProgress& progress);

  MemoryPlan plan_;
  bool is_allocated_ = false;
  // Each part is ahead of those that use it.
  std::shared_ptr<FileWatch> files_ = FileWatch::current();
  ChosenDevices chosen_;
  std::vector<std::unique_ptr<Rank>> ranks_;
  std::vector<MemoryFacts> facts_;
  mutable std::mutex mutex_;
  std::string fault_;
  FaultHandler on_fault_;
  std::vector<std::unique_ptr<Worker>> workers_;
};

}  // namespace tailrace
