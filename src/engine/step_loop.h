#pragma once

#include <condition_variable>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <unordered_map>
#include <utility>
#include <vector>

#include "cluster/node_options.h"
#include "engine/outbox.h"
#include "engine/requests/mask_workers.h"
#include "engine/requests/request_state.h"
#include "engine/scheduler/scheduler.h"
#include "engine/speculation/budget.h"
#include "engine/worker/step_runner.h"

namespace tailrace {

/// A round is one step of one sequence that has drafts.
struct DraftStats {
  std::int64_t draft_rounds = 0;
  std::int64_t draft_tokens = 0;
  std::int64_t accepted_drafts = 0;
  std::vector<std::int64_t> accepted_by_position;
};

struct EngineStats : DraftStats {
  int running = 0;
  int waiting = 0;
  int pages_in_use = 0;
  int pages_cached = 0;
  int pages = 0;
  /// Tokens that sequences started or resumed after, by the tier that had them.
  std::int64_t device_hit_tokens = 0;
  std::int64_t host_hit_tokens = 0;
  // The host tier's pages, counted as `pages` are.
  int host_pages = 0;
  int host_pages_cached = 0;
  std::int64_t host_pages_stored = 0;
  std::int64_t host_pages_loaded = 0;
  std::int64_t failed_transfers = 0;
  std::int64_t steps = 0;
  std::int64_t preemptions = 0;
  std::int64_t tiles_encoded = 0;
  std::int64_t tiles_reused = 0;
  /// Draws that were put off because their masks came late.
  std::int64_t late_masks = 0;
  /// Empty while the device is healthy.
  std::string fault;
};

/// What becomes of running requests when the loop is paused. Those that arrive meanwhile wait.
enum class Pause : std::uint8_t { none, they_wait, they_finish, they_abort };

/// The thread that schedules, launches and collects steps. Every request to it ends with exactly one update that has
/// a finish reason. Its functions are safe to call from many threads.
class StepLoop {
 public:
  /// With `runs_ahead`, a step is launched before the one ahead of it is collected. `mask_wait` is as in
  /// `EngineOptions`. The runner must last until `stop` returns, and the outbox as long as the loop.
  StepLoop(StepRunner& runner, const SchedulerLimits& limits, DraftBudget budget, PromptCost prompt_cost,
           bool runs_ahead, Seconds mask_wait, Outbox& outbox);
  StepLoop(const StepLoop&) = delete;
  StepLoop& operator=(const StepLoop&) = delete;
  ~StepLoop();

  void add(std::vector<std::shared_ptr<RequestState>> requests);
  void cancel(RequestId id);
  /// Does nothing to a request that is not waiting for them.
  void supply_logits(RequestId id, std::vector<float> logits);
  /// Fails every request, now and later, as a fault of the device does.
  void fail(const std::string& reason);
  /// Aborts every request and ends the thread. Later requests fail. One thread at a time may call it.
  void stop();
  /// Returns once no step or transfer is under way, and none will start. One thread at a time may pause the loop.
  /// Throws DeviceError if it has stopped.
  void pause(Pause how);
  /// With a `refusal`, requests fail with that until the next call. `forgets` drops all that the caches hold, and
  /// needs the running requests to have ended.
  void resume(std::string refusal, bool forgets);
  std::string refusal() const;
  EngineStats stats() const;
  /// From a count of tokens to how many steps have computed that many.
  std::map<int, std::int64_t> step_sizes() const;

 private:
  void run();
  bool read_inbox();
  bool can_park() const;
  void park();
  std::unique_ptr<Scheduler> create_scheduler();
  void advance();
  void collect();
  void draw(const Step& step);
  void wait_for_masks(const Step& step);
  void take_masks(std::vector<MadeMask> masks);
  Seconds mask_allowance() const;
  bool share_out_drafts(std::span<DraftOffer> offers);
  void receive(RequestState& request, const Chunk& chunk, std::span<const std::int32_t> tokens);
  void draw_from(RequestId id, std::span<const float> logits);
  void ask_for_masks(RequestState& request, std::span<const std::int32_t> tokens);
  void abort(RequestState& request);
  void finish(RequestState& request);
  void report(int new_step_tokens = 0);
  void fail_all(const std::string& fault);

  StepRunner& runner_;
  Outbox& outbox_;
  const int most_in_flight_;
  const Seconds mask_wait_;

  // The loop's thread alone uses these.
  SchedulerLimits limits_;
  PromptCost prompt_cost_;
  std::unique_ptr<Scheduler> scheduler_;
  /// What earlier schedulers counted.
  EngineStats earlier_;
  DraftBudget budget_;
  std::vector<const DraftForecast*> forecasts_;
  /// Whether the step launched last runs the learned drafter.
  bool drafter_is_running_ = false;
  DraftStats draft_stats_;
  std::unordered_map<RequestId, std::shared_ptr<RequestState>> requests_;
  std::vector<Update> updates_;
  std::vector<MaskTask> mask_tasks_;
  std::int64_t steps_ = 0;
  std::int64_t late_masks_ = 0;
  int masks_under_way_ = 0;
  /// How long the quicker of recent steps took.
  Seconds usual_step_ = Seconds::max();
  /// Whether the last iteration found nothing to launch or collect.
  bool idle_ = true;

  // The mutex guards these.
  mutable std::mutex mutex_;
  std::condition_variable woken_;
  std::vector<std::shared_ptr<RequestState>> arrivals_;
  /// So many of them came before the pause, and count as running.
  std::ptrdiff_t early_arrivals_ = 0;
  std::vector<RequestId> cancellations_;
  std::vector<MadeMask> masks_;
  std::vector<std::pair<RequestId, std::vector<float>>> processed_;
  /// The loop is not woken for fewer.
  std::size_t masks_wanted_ = 1;
  bool stopping_ = false;
  std::string failure_;
  std::string refusal_;
  Pause pause_ = Pause::none;
  bool is_parked_ = false;
  bool forgets_ = false;
  std::condition_variable parked_;
  EngineStats stats_;
  std::map<int, std::int64_t> step_sizes_;

  MaskWorkers mask_workers_;
  std::thread thread_;
};

}  // namespace tailrace
