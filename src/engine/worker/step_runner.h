#pragma once

#include <array>
#include <chrono>
#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "cluster/watchdog.h"
#include "engine/requests/request_state.h"
#include "engine/scheduler/step_plan.h"
#include "engine/worker/rank_group.h"

namespace tailrace {

/// One step, from its plan to its results. The device reads and writes its memory until it has been collected.
class Step {
 public:
  StepPlan plan;
  /// One for each chunk. A request may finish while its step runs.
  std::vector<std::shared_ptr<RequestState>> requests;

  /// Whether a chunk draws for an unfinished request whose mask has not come.
  bool lacks_mask(std::size_t chunk) const;
  int lacking_masks() const;

 private:
  friend class StepRunner;

  /// A chunk's logits or hidden states.
  struct RowCopy {
    RequestState* request = nullptr;
    int first_output = 0;
    int outputs = 0;
    std::vector<float> values;
  };

  Buffer input_buffer_;
  Buffer pixels_;
  Buffer results_;
  std::unique_ptr<Fence> fence_;
  std::chrono::steady_clock::time_point launch_time_;
  std::span<const std::byte> staged_;
  /// By chunk: whether the head ran without its mask, so that its result means nothing.
  std::vector<bool> dropped_;
  std::span<SampleRow> sample_rows_;
  /// Without its `inputs` bytes, which rank 0 takes straight from `input_buffer_`.
  StepInputs inputs_;
  int result_count_ = 0;
  std::vector<RowCopy> logits_;
  std::vector<RowCopy> hidden_states_;
};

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
  /// Enqueues `next()` up to its head. With `draw`, that takes one upload and one download, unless it has masks, tiles,
  /// embeddings, rows to return or a great many biases.
  void launch();
  /// Enqueues the rest of the step that was launched last. The step before it may be collected first. Chunks that still
  /// lack their masks give no result.
  void draw();

  /// Called for each request of a step that was unfinished when the step ended, with the tokens that it gained.
  using Receiver = std::function<void(RequestState& request, std::span<const std::int32_t> tokens)>;
  /// Waits for the oldest step in flight and records its results in its requests.
  void collect(const Receiver& receiver);
  /// How long the step that was collected last had the device.
  std::chrono::steady_clock::duration last_duration() const { return last_duration_; }
  /// Throws if a file of the weights has changed. Every step does this too.
  void check_files() const { group_.files().check(); }
  /// Frees the other ranks from waiting for a step that has failed here.
  void abort(const std::string& reason) { group_.abort(reason); }

 private:
  void size_order(Step& step) const;
  static std::vector<TileTask> order_tiles(Step& step);
  void stage_batch(Step& step, const InputLayout& layout);
  int stage_image_rows(Step& step) const;
  int upload_embeddings(const RequestState& request, const Chunk& chunk, BatchRow* rows, int first_free);
  int stage_sampling(Step& step, const InputLayout& layout) const;
  std::span<const std::uint32_t> stage_masks(Step& step) const;
  void request_rows(Step& step) const;
  void share(const StepInputs& inputs, std::span<const std::byte> staged);
  void download_rows(const Rows& rows, int first_output, std::vector<Step::RowCopy>& copies);

  RankGroup& group_;
  decltype(Peers::send) send_;
  decltype(Peers::send_masks) send_masks_;
  Rank& rank_;
  Device& device_;
  const StepCapacity& capacity_;
  std::array<Step, 2> steps_;
  std::size_t launched_ = 0;
  std::size_t collected_ = 0;
  std::chrono::steady_clock::time_point last_end_;
  std::chrono::steady_clock::duration last_duration_{};
  /// Null for a sole rank, which waits for no other.
  std::unique_ptr<Watchdog> watchdog_;
};

}  // namespace tailrace
