#include "engine/step_loop.h"

#include <chrono>
#include <exception>
#include <utility>

#include "base/error.h"

namespace tailrace {
namespace {

// When all streams are masked, they wait this long for each other's masks, or they would split into small batches.
constexpr std::chrono::milliseconds kStragglerPatience(5);
// So that an idle engine, too, soon shows a fault.
constexpr std::chrono::milliseconds kBetweenFileChecks(250);

}  // namespace

StepLoop::StepLoop(StepRunner& runner, const SchedulerLimits& limits, bool runs_ahead, Outbox& outbox)
    : runner_(runner), outbox_(outbox), most_in_flight_(runs_ahead ? 2 : 1), scheduler_(limits) {
  stats_.pages = limits.pages;
  thread_ = std::thread([this] { run(); });
}

StepLoop::~StepLoop() { stop(); }

void StepLoop::add(std::vector<std::shared_ptr<Job>> jobs) {
  std::unique_lock lock(mutex_);
  if (!stopping_ && stats_.fault.empty()) {
    move_to_end(arrivals_, std::move(jobs));
    lock.unlock();
    woken_.notify_one();
    return;
  }
  const std::string reason = stopping_ ? "The engine is closed. Load the model again." : stats_.fault;
  lock.unlock();
  std::vector<Update> refusals;
  for (const auto& job : jobs) {
    job->update().fail(ErrorCode::engine_unavailable, reason);
    refusals.push_back(job->take_update());
  }
  outbox_.post(refusals);
}

void StepLoop::cancel(RequestId id) {
  const std::lock_guard lock(mutex_);
  if (stopping_ || !stats_.fault.empty()) return;
  cancellations_.push_back(id);
  woken_.notify_one();
}

void StepLoop::supply_mask(RequestId id, TokenMask mask) {
  const std::lock_guard lock(mutex_);
  if (stopping_ || !stats_.fault.empty()) return;
  masks_.emplace_back(id, std::move(mask));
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
  if (thread_.joinable()) thread_.join();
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
    while (!jobs_.empty()) abort(*jobs_.begin()->second);
    report();
  } catch (const std::exception& error) {
    runner_.abort(error.what());
    fail_all(concat("The engine has stopped and must be loaded again: ", error.what()));
  }
}

// Sleeps while there is nothing to do. Returns false once the loop must stop.
bool StepLoop::read_inbox() {
  std::unique_lock lock(mutex_);
  const auto has_news = [this](int masks) {
    return stopping_ || !failure_.empty() || !arrivals_.empty() || !cancellations_.empty() ||
           std::ssize(masks_) >= masks;
  };
  while (idle_ && !woken_.wait_for(lock, kBetweenFileChecks, [&] { return has_news(1); })) {
    lock.unlock();
    runner_.check_files();
    lock.lock();
  }
  if (const int stragglers = runner_.in_flight() == 0 ? scheduler_.stragglers() : 0) {
    woken_.wait_for(lock, kStragglerPatience, [&] { return has_news(stragglers); });
  }
  if (!failure_.empty()) throw DeviceError(failure_);
  const auto arrivals = std::exchange(arrivals_, {});
  const auto cancellations = std::exchange(cancellations_, {});
  auto masks = std::exchange(masks_, {});
  const bool stopping = stopping_;
  stats_.waiting += static_cast<int>(arrivals.size());
  lock.unlock();

  for (const auto& job : arrivals) jobs_.emplace(job->id(), job);
  for (const auto& job : arrivals) scheduler_.add(job->id(), job->take_sequence());
  for (const RequestId id : cancellations) {
    if (const auto found = jobs_.find(id); found != jobs_.end()) abort(*found->second);
  }
  for (auto& [id, mask] : masks) {
    const auto found = jobs_.find(id);
    if (found == jobs_.end()) continue;
    found->second->set_mask(std::move(mask));
    scheduler_.mask_arrived(id);
  }
  return !stopping;
}

void StepLoop::advance() {
  Step& step = runner_.next();
  const bool plans = runner_.in_flight() == 0 || scheduler_.stragglers() == 0;
  if (plans) scheduler_.plan(step.plan);
  const bool has_work = plans && !step.plan.chunks.empty();
  idle_ = !has_work && runner_.in_flight() == 0;
  if (has_work) {
    for (const Chunk& chunk : step.plan.chunks) step.jobs.push_back(jobs_.at(chunk.request));
    ++steps_;
    report(static_cast<int>(step.plan.tokens.size()));
    runner_.launch();
  }
  if (runner_.in_flight() >= (has_work ? most_in_flight_ : 1)) {
    runner_.collect([this](Job& job, std::span<const std::int32_t> tokens) { receive(job, tokens); });
  }
}

void StepLoop::receive(Job& job, std::span<const std::int32_t> tokens) {
  for (const std::int32_t token : tokens) scheduler_.append(job.id(), token);
  if (job.finished()) {
    finish(job);
  } else if (job.request().stream && !tokens.empty()) {
    updates_.push_back(job.take_update());
  }
}

void StepLoop::abort(Job& job) {
  job.update().finish_reason = FinishReason::abort;
  finish(job);
}

void StepLoop::finish(Job& job) {
  const RequestId id = job.id();
  if (job.update().error == ErrorCode::internal_error) {
    scheduler_.discard(id);
  } else {
    scheduler_.remove(id);
  }
  updates_.push_back(job.take_update());
  jobs_.erase(id);
}

// The figures go first, so that whoever sees a request end also sees its pages free.
void StepLoop::report(int new_step_tokens) {
  {
    const std::lock_guard lock(mutex_);
    stats_.waiting = scheduler_.waiting();
    stats_.running = static_cast<int>(jobs_.size()) - stats_.waiting;
    stats_.pages_in_use = scheduler_.pool().in_use();
    stats_.pages_cached = scheduler_.pool().idle();
    stats_.steps = steps_;
    if (new_step_tokens > 0) ++step_sizes_[new_step_tokens];
    stats_.preemptions = scheduler_.preemptions();
    stats_.tiles_encoded = scheduler_.tiles_encoded();
    stats_.tiles_reused = scheduler_.tiles_reused();
  }
  outbox_.post(updates_);
}

void StepLoop::fail_all(const std::string& fault) {
  {
    const std::lock_guard lock(mutex_);
    stats_.running = stats_.waiting = stats_.pages_in_use = stats_.pages_cached = 0;
    stats_.fault = fault;
    for (const auto& job : std::exchange(arrivals_, {})) jobs_.emplace(job->id(), job);
  }
  for (const auto& [id, job] : std::exchange(jobs_, {})) {
    job->update().fail(ErrorCode::engine_unavailable, fault);
    updates_.push_back(job->take_update());
  }
  outbox_.post(updates_);
}

}  // namespace tailrace
