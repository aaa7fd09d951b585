#include "engine/step_loop.h"

#include <algorithm>
#include <chrono>
#include <exception>
#include <functional>
#include <utility>

#include "base/error.h"

namespace tailrace {
namespace {

// A step may wait for its masks for this share of its usual time, in which the device is busy with its layers anyway.
constexpr double kShareForMasks = 0.75;
// Of the time that masks have, this share may go on those after drafts.
constexpr double kShareForDraftMasks = 0.4;
constexpr Seconds kLongestMaskWait(0.02);
// While masks are under way, an idle loop sees this often whether they need more threads.
constexpr std::chrono::milliseconds kBetweenMaskChecks(5);
// So that an idle engine, too, soon shows a fault.
constexpr std::chrono::milliseconds kBetweenFileChecks(250);

constexpr const char* kClosedEngine = "The engine is closed. Load the model again.";

}  // namespace

StepLoop::StepLoop(StepRunner& runner, const SchedulerLimits& limits, DraftBudget budget, PromptCost prompt_cost,
                   bool runs_ahead, Seconds mask_wait, Outbox& outbox)
    : runner_(runner),
      outbox_(outbox),
      most_in_flight_(runs_ahead ? 2 : 1),
      mask_wait_(mask_wait),
      limits_(limits),
      prompt_cost_(std::move(prompt_cost)),
      scheduler_(create_scheduler()),
      budget_(std::move(budget)),
      mask_workers_([this](MadeMask made) {
        std::unique_lock lock(mutex_);
        masks_.push_back(std::move(made));
        const bool wakes = masks_.size() >= masks_wanted_;
        lock.unlock();
        if (wakes) woken_.notify_one();
      }) {
  stats_.pages = limits.pool_pages();
  stats_.host_pages = limits.host_count(PoolKind::cache);
  draft_stats_.accepted_by_position.resize(limits.max_drafts);
  static_cast<DraftStats&>(stats_) = draft_stats_;
  thread_ = std::thread([this] { run(); });
}

StepLoop::~StepLoop() { stop(); }

std::unique_ptr<Scheduler> StepLoop::create_scheduler() {
  return std::make_unique<Scheduler>(
      limits_, [this](std::span<DraftOffer> offers) { return share_out_drafts(offers); }, prompt_cost_);
}

void StepLoop::add(std::vector<std::shared_ptr<RequestState>> requests) {
  std::unique_lock lock(mutex_);
  if (!stopping_ && stats_.fault.empty() && refusal_.empty()) {
    move_to_end(arrivals_, std::move(requests));
    lock.unlock();
    woken_.notify_one();
    return;
  }
  const std::string reason = stopping_ ? kClosedEngine : stats_.fault.empty() ? refusal_ : stats_.fault;
  lock.unlock();
  std::vector<Update> refusals;
  for (const auto& request : requests) {
    request->update().fail(ErrorCode::engine_unavailable, reason);
    refusals.push_back(request->take_update());
  }
  outbox_.post(refusals);
}

void StepLoop::cancel(RequestId id) {
  const std::lock_guard lock(mutex_);
  if (stopping_ || !stats_.fault.empty()) return;
  cancellations_.push_back(id);
  woken_.notify_one();
}

void StepLoop::supply_logits(RequestId id, std::vector<float> logits) {
  const std::lock_guard lock(mutex_);
  if (stopping_ || !stats_.fault.empty()) return;
  processed_.emplace_back(id, std::move(logits));
  woken_.notify_one();
}

void StepLoop::fail(const std::string& reason) {
  const std::lock_guard lock(mutex_);
  failure_ = reason;
  woken_.notify_one();
}

void StepLoop::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  woken_.notify_one();
  parked_.notify_all();
  if (thread_.joinable()) thread_.join();
}

void StepLoop::pause(Pause how) {
  std::unique_lock lock(mutex_);
  pause_ = how;
  early_arrivals_ = std::ssize(arrivals_);
  woken_.notify_one();
  parked_.wait(lock, [this] { return is_parked_ || stopping_ || !stats_.fault.empty(); });
  if (is_parked_) return;
  pause_ = Pause::none;
  throw DeviceError(stopping_ ? kClosedEngine : stats_.fault);
}

void StepLoop::resume(std::string refusal, bool forgets) {
  std::unique_lock lock(mutex_);
  refusal_ = std::move(refusal);
  forgets_ = forgets;
  pause_ = Pause::none;
  decltype(arrivals_) refused;
  if (!refusal_.empty()) refused.swap(arrivals_);
  woken_.notify_one();
  // So that the figures are the new scheduler's, and the next pause is not taken for this one.
  parked_.wait(lock, [this] { return !is_parked_; });
  lock.unlock();
  add(std::move(refused));
}

std::string StepLoop::refusal() const {
  const std::lock_guard lock(mutex_);
  return refusal_;
}

// Under the mutex.
bool StepLoop::can_park() const {
  return pause_ == Pause::they_wait || pause_ == Pause::they_abort || (pause_ != Pause::none && requests_.empty());
}

void StepLoop::park() {
  while (runner_.in_flight() > 0) collect();
  while (runner_.has_transfers()) {
    if (const auto succeeded = runner_.take_ended_transfer()) {
      scheduler_->end_transfer(*succeeded);
    } else {
      std::this_thread::sleep_for(kBetweenTransferPolls);
    }
  }
  std::unique_lock lock(mutex_);
  const bool aborts = pause_ == Pause::they_abort;
  lock.unlock();
  while (aborts && !requests_.empty()) abort(*requests_.begin()->second);
  report();

  lock.lock();
  is_parked_ = true;
  parked_.notify_all();
  woken_.wait(lock, [this] { return pause_ == Pause::none; });
  const std::string refusal = refusal_;
  if (forgets_) earlier_ = stats_;
  const bool forgets = forgets_;
  lock.unlock();
  // Those that waited cannot go on, if the change has failed.
  while (!refusal.empty() && !requests_.empty()) {
    requests_.begin()->second->update().fail(ErrorCode::engine_unavailable, refusal);
    finish(*requests_.begin()->second);
  }
  if (forgets) scheduler_ = create_scheduler();
  report();
  lock.lock();
  is_parked_ = false;
  parked_.notify_all();
}

EngineStats StepLoop::stats() const {
  const std::lock_guard lock(mutex_);
  EngineStats stats = stats_;
  stats.waiting += static_cast<int>(arrivals_.size());
  return stats;
}

std::map<int, std::int64_t> StepLoop::step_sizes() const {
  const std::lock_guard lock(mutex_);
  return step_sizes_;
}

void StepLoop::run() {
  try {
    while (read_inbox()) {
      advance();
      report();
    }
    while (!requests_.empty()) abort(*requests_.begin()->second);
    report();
  } catch (const std::exception& error) {
    runner_.abort(error.what());
    fail_all(concat("The engine has stopped and must be loaded again: ", error.what()));
  }
}

// Sleeps while there is nothing to do. Returns false once the loop must stop.
bool StepLoop::read_inbox() {
  std::unique_lock lock(mutex_);
  const auto has_news = [this] {
    const bool takes_arrivals = early_arrivals_ > 0 || (pause_ == Pause::none && !arrivals_.empty());
    const bool has_answers = !masks_.empty() || !processed_.empty();
    return stopping_ || !failure_.empty() || takes_arrivals || can_park() || !cancellations_.empty() || has_answers;
  };
  if (idle_ && runner_.has_transfers()) {
    woken_.wait_for(lock, kBetweenTransferPolls, has_news);
    idle_ = false;
  }
  while (idle_ && !woken_.wait_for(lock, masks_under_way_ > 0 ? kBetweenMaskChecks : kBetweenFileChecks, has_news)) {
    lock.unlock();
    runner_.check_files();
    mask_workers_.start(mask_tasks_);
    lock.lock();
  }
  if (!failure_.empty()) throw DeviceError(failure_);
  const auto cancellations = std::exchange(cancellations_, {});
  // During a pause they wait, unless they are about to end.
  const auto waits = [&](const auto& request) {
    return pause_ == Pause::they_finish && !stopping_ && std::ranges::count(cancellations, request->id()) == 0;
  };
  const std::ptrdiff_t early = std::exchange(early_arrivals_, 0);
  const auto waiting = std::stable_partition(arrivals_.begin() + early, arrivals_.end(), std::not_fn(waits));
  const std::vector arrivals(arrivals_.begin(), waiting);
  arrivals_.erase(arrivals_.begin(), waiting);
  const bool parks = can_park() && (early == 0 || pause_ != Pause::they_finish);
  auto masks = std::exchange(masks_, {});
  const auto processed = std::exchange(processed_, {});
  const bool stopping = stopping_;
  stats_.waiting += static_cast<int>(arrivals.size());
  lock.unlock();

  for (const auto& request : arrivals) requests_.emplace(request->id(), request);
  for (const auto& request : arrivals) scheduler_->add(request->id(), request->take_sequence());
  for (const RequestId id : cancellations) {
    if (const auto found = requests_.find(id); found != requests_.end()) abort(*found->second);
  }
  take_masks(std::move(masks));
  for (const auto& [id, logits] : processed) draw_from(id, logits);
  if (parks && !stopping) park();
  return !stopping;
}

void StepLoop::advance() {
  Step& step = runner_.next();
  while (const auto succeeded = runner_.take_ended_transfer()) scheduler_->end_transfer(*succeeded);
  scheduler_->plan(step.plan);
  runner_.start_transfers();
  const bool has_work = !step.plan.chunks.empty();
  idle_ = !has_work && runner_.in_flight() == 0;
  if (has_work) {
    for (const Chunk& chunk : step.plan.chunks) {
      step.requests.push_back(requests_.at(chunk.request));
      if (chunk.draws()) step.requests.back()->expect_draws(chunk.drafts);
    }
    drafter_is_running_ = step.plan.runs_drafter;
    ++steps_;
    report(static_cast<int>(step.plan.tokens.size()));
    runner_.launch();
    draw(step);
  }
  if (runner_.in_flight() >= (has_work ? most_in_flight_ : 1)) collect();
}

bool StepLoop::share_out_drafts(std::span<DraftOffer> offers) {
  forecasts_.clear();
  for (DraftOffer& offer : offers) {
    RequestState& request = *requests_.at(offer.request);
    forecasts_.push_back(&request.forecast());
    if (request.grammar() && offer.rows_ahead == 0) offer.most = std::min(offer.most, request.masked_drafts());
  }
  return budget_.share_out(offers, forecasts_, drafter_is_running_);
}

void StepLoop::collect() {
  const StepPlan& plan = runner_.collect([this](auto&&... results) { receive(results...); });
  if (plan.only_decodes()) budget_.record_time(plan, Seconds(runner_.last_duration()).count());
  if (masks_under_way_ > 0 || !mask_tasks_.empty()) mask_workers_.start(mask_tasks_);
  // It rises slowly, since a step with a long prompt says nothing of the next.
  usual_step_ = std::min<Seconds>(runner_.last_duration(), usual_step_ * 1.25);
}

// While the step's layers run, the step before it gives the tokens from which its masks are made.
void StepLoop::draw(const Step& step) {
  std::vector<std::size_t> late;
  if (step.lacking_masks() > 0) {
    if (runner_.in_flight() > 1) {
      collect();
      report();
    }
    wait_for_masks(step);
    for (std::size_t chunk = 0; chunk < step.requests.size(); ++chunk) {
      if (step.lacks_masks(chunk)) late.push_back(chunk);
    }
  }
  runner_.draw();
  for (const std::size_t chunk : late) {
    scheduler_->redo_draws(step.plan.chunks[chunk]);
    step.requests[chunk]->withdraw_draws();
    ++late_masks_;
  }
}

// How long after its token a mask is still in time for the next step.
Seconds StepLoop::mask_allowance() const {
  const Seconds hidden = kShareForMasks * usual_step_;
  return most_in_flight_ > 1 ? std::max(mask_wait_, std::min(hidden, kLongestMaskWait)) : hidden + mask_wait_;
}

void StepLoop::wait_for_masks(const Step& step) {
  // A device that does not run ahead has finished the layers by now.
  const auto deadline = std::chrono::steady_clock::now() + (most_in_flight_ > 1 ? mask_allowance() : mask_wait_);
  bool waits = true;
  for (int lacking = step.lacking_masks(); waits && lacking > 0; lacking = step.lacking_masks()) {
    std::unique_lock lock(mutex_);
    masks_wanted_ = lacking;
    waits = woken_.wait_until(lock, deadline, [this] { return stopping_ || masks_.size() >= masks_wanted_; });
    waits = waits && !stopping_;
    masks_wanted_ = 1;
    auto masks = std::exchange(masks_, {});
    lock.unlock();
    take_masks(std::move(masks));
  }
}

void StepLoop::take_masks(std::vector<MadeMask> masks) {
  for (MadeMask& made : masks) {
    --masks_under_way_;
    const auto found = requests_.find(made.request);
    if (found == requests_.end()) continue;
    RequestState& request = *found->second;
    if (!made.masks.empty()) {
      request.set_masks(std::move(made.masks));
      scheduler_->mask_arrived(made.request, made.took > mask_allowance());
      continue;
    }
    request.update().finish_reason = FinishReason::complete;
    if (made.error != ErrorCode::none) request.update().fail(made.error, std::move(made.error_message));
    finish(request);
  }
}

void StepLoop::receive(RequestState& request, const Chunk& chunk, std::span<const std::int32_t> tokens) {
  if (request.awaits_logits()) return updates_.push_back(request.take_update());
  scheduler_->append(chunk, tokens);
  draft_stats_.draft_rounds += chunk.drafts > 0 ? 1 : 0;
  draft_stats_.draft_tokens += chunk.drafts;
  for (std::size_t draft = 0; draft + 1 < tokens.size(); ++draft) {
    ++draft_stats_.accepted_drafts;
    ++draft_stats_.accepted_by_position[draft];
  }
  if (request.finished()) return finish(request);
  if (tokens.empty()) return;
  if (request.grammar()) ask_for_masks(request, tokens);
  if (request.spec().stream) updates_.push_back(request.take_update());
}

void StepLoop::draw_from(RequestId id, std::span<const float> logits) {
  const auto found = requests_.find(id);
  if (found == requests_.end() || !found->second->awaits_logits()) return;
  const std::shared_ptr<RequestState> request = found->second;
  request->draw_from(logits);
  // Under a grammar it sits out until its next mask has come.
  if (!request->grammar()) scheduler_->mask_arrived(id, false);
  receive(*request, {.request = id, .slot = 0}, std::vector(request->update().token_ids));
  if (!mask_tasks_.empty()) mask_workers_.start(mask_tasks_);
}

// The step's results hold the next drafts, so their masks can be made while the next step's layers run.
void StepLoop::ask_for_masks(RequestState& request, std::span<const std::int32_t> tokens) {
  const bool is_slow = scheduler_->has_slow_masks(request.id());
  int& count = request.masked_drafts();
  if (!request.lacks_masks()) {
    const auto most = static_cast<int>(draft_stats_.accepted_by_position.size());
    count = is_slow || request.spec().processes_logits
                ? 0
                : std::min(budget_.worth_preparing(request.forecast().known()), most);
  }
  const auto drafts = std::span(request.forecast().slot().tokens).subspan(1, count);
  mask_tasks_.push_back({.request = request.id(),
                         .state = request.grammar(),
                         .tokens = {tokens.begin(), tokens.end()},
                         .drafts = {drafts.begin(), drafts.end()},
                         .time_for_drafts = kShareForDraftMasks * mask_allowance(),
                         .was_slow = is_slow});
  ++masks_under_way_;
}

void StepLoop::abort(RequestState& request) {
  request.update().finish_reason = FinishReason::abort;
  finish(request);
}

void StepLoop::finish(RequestState& request) {
  const RequestId id = request.id();
  if (request.update().error == ErrorCode::internal_error) {
    scheduler_->discard(id);
  } else {
    scheduler_->remove(id);
  }
  if (request.grammar()) mask_tasks_.push_back({id, std::move(request.grammar())});
  updates_.push_back(request.take_update());
  requests_.erase(id);
}

// The figures go first, so that whoever sees a request end also sees its pages free.
void StepLoop::report(int new_step_tokens) {
  {
    const std::lock_guard lock(mutex_);
    stats_.waiting = scheduler_->waiting();
    stats_.running = static_cast<int>(requests_.size()) - stats_.waiting;
    stats_.pages_in_use = scheduler_->pool().in_use();
    stats_.pages_cached = scheduler_->pool().idle();
    stats_.device_hit_tokens = earlier_.device_hit_tokens + scheduler_->hits().device;
    stats_.host_hit_tokens = earlier_.host_hit_tokens + scheduler_->hits().host;
    const HostTier::Counts host = scheduler_->tier().counts();
    stats_.host_pages_cached = host.pages_cached;
    stats_.host_pages_stored = earlier_.host_pages_stored + host.pages_stored;
    stats_.host_pages_loaded = earlier_.host_pages_loaded + host.pages_loaded;
    stats_.failed_transfers = earlier_.failed_transfers + host.failed_transfers;
    static_cast<DraftStats&>(stats_) = draft_stats_;
    stats_.steps = steps_;
    stats_.late_masks = late_masks_;
    if (new_step_tokens > 0) ++step_sizes_[new_step_tokens];
    stats_.preemptions = earlier_.preemptions + scheduler_->preemptions();
    stats_.tiles_encoded = earlier_.tiles_encoded + scheduler_->tiles_encoded();
    stats_.tiles_reused = earlier_.tiles_reused + scheduler_->tiles_reused();
  }
  outbox_.post(updates_);
}

void StepLoop::fail_all(const std::string& fault) {
  {
    const std::lock_guard lock(mutex_);
    stats_.running = stats_.waiting = stats_.pages_in_use = stats_.pages_cached = stats_.host_pages_cached = 0;
    stats_.fault = fault;
    is_parked_ = false;
    parked_.notify_all();
    for (const auto& request : std::exchange(arrivals_, {})) requests_.emplace(request->id(), request);
  }
  for (const auto& [id, request] : std::exchange(requests_, {})) {
    request->update().fail(ErrorCode::engine_unavailable, fault);
    updates_.push_back(request->take_update());
  }
  outbox_.post(updates_);
}

}  // namespace tailrace
