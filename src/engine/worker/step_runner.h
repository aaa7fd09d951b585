#pragma once

#include <array>
#include <chrono>
#include <cstddef>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "cluster/watchdog.h"
#include "engine/worker/rank_group.h"
#include "engine/worker/step.h"

namespace tailrace {

/// Turns plans into the ranks' work, and rank 0's results into requests' updates. Two steps may be under way at once.
class StepRunner {
 public:
  /// The group holds rank 0, is loaded, and outlives the runner.
  StepRunner(RankGroup& group, const Peers& peers);
  StepRunner(const StepRunner&) = delete;
  StepRunner& operator=(const StepRunner&) = delete;
  ~StepRunner();

  int in_flight() const { return static_cast<int>(launched_ - collected_); }

  /// The step to fill in and launch.
  Step& next() { return steps_[launched_ % steps_.size()]; }
  /// Starts the transfers of `next()` on every rank. Comes before `launch`, and for a plan without chunks too.
  void start_transfers();
  bool has_transfers() const { return !transfers_.empty(); }
  /// If the oldest transfer has ended on every rank: whether it succeeded. Each is reported once.
  std::optional<bool> take_ended_transfer();

  /// Enqueues `next()` up to its head. With `draw`, that takes one upload and one download, unless it has masks, tiles,
  /// embeddings, rows to return or a great many biases.
  void launch();
  /// Enqueues the rest of the step that was launched last. The step before it may be collected first. Chunks that still
  /// lack their masks give no result.
  void draw();

  /// Called for each request of a step that was unfinished when the step ended, with the tokens that it gained.
  using Receiver = std::function<void(RequestState& request, const Chunk& chunk, std::span<const std::int32_t> tokens)>;
  /// Waits for the oldest step in flight and records its results in its requests. Returns its plan, which lasts until
  /// the next is made.
  const StepPlan& collect(const Receiver& receiver);
  /// How long the step that was collected last had the device.
  std::chrono::steady_clock::duration last_duration() const { return last_duration_; }
  /// Throws if a file of the weights has changed. Every step does this too.
  void check_files() const { group_.files().check(); }
  /// Frees the other ranks from waiting for a step that has failed here.
  void abort(const std::string& reason) { group_.abort(reason); }

 private:
  static std::vector<TileTask> order_tiles(Step& step);
  void request_rows(Step& step) const;
  void download_draft_logits(Step& step);
  void hand_over_proposals(Step& step) const;
  void share(const StepInputs& inputs, std::span<const std::byte> staged);
  void download_rows(const Rows& rows, int first_output, std::vector<Step::RowCopy>& copies);

  RankGroup& group_;
  decltype(Peers::send) send_;
  decltype(Peers::send_masks) send_masks_;
  Rank& rank_;
  Device& device_;
  const StepCapacity& capacity_;
  std::array<Step, 2> steps_;
  std::deque<std::shared_ptr<SharedTransfers::Outcome>> transfers_;
  std::size_t launched_ = 0;
  std::size_t collected_ = 0;
  std::chrono::steady_clock::time_point last_end_;
  std::chrono::steady_clock::duration last_duration_{};
  /// Null for a sole rank, which waits for no other.
  std::unique_ptr<Watchdog> watchdog_;
};

}  // namespace tailrace
