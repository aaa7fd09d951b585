#include "engine/requests/mask_workers.h"

#include <algorithm>
#include <exception>
#include <span>
#include <system_error>
#include <utility>

#include "base/error.h"
#include "base/machine.h"

namespace tailrace {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kMostUsualThreads = 16;
constexpr std::size_t kMostThreads = 64;
/// Most masks take a tenth of this.
constexpr std::chrono::milliseconds kSlowMask(2);

// A fork takes the drafts, so that nothing that goes wrong with one reaches the request.
void add_draft_masks(const MaskTask& task, std::vector<TokenMask>& masks) {
  std::unique_ptr<Grammar> fork;
  try {
    for (const std::int32_t draft : task.drafts) {
      const bool is_allowed = (masks.back().at(draft / 32) >> (draft % 32) & 1U) != 0;
      if (!is_allowed || Clock::now() - task.asked > task.time_for_drafts) return;
      if (!fork) fork = task.state->own->fork();
      if (!fork->advance(draft)) return;
      masks.push_back(fork->mask());
    }
  } catch (const std::exception&) {
    // If that draft is drawn, the request meets the error in its own next task.
  }
}

MadeMask make_mask(const MaskTask& task) {
  MadeMask made{.request = task.request};
  try {
    GrammarState& state = *task.state;
    if (!state.own) state.own = state.start->fork();
    for (const std::int32_t token : std::span(task.tokens).first(task.tokens.size() - 1)) state.own->pass(token);
    if (state.own->advance(task.tokens.back())) {
      made.masks.push_back(state.own->mask());
      add_draft_masks(task, made.masks);
    }
  } catch (const std::exception& error) {
    const bool is_requests_fault = dynamic_cast<const InvalidArgumentError*>(&error) != nullptr;
    made.error = is_requests_fault ? ErrorCode::invalid_request : ErrorCode::internal_error;
    made.error_message = error.what();
  }
  made.took = Clock::now() - task.asked;
  return made;
}

}  // namespace

MaskWorkers::MaskWorkers(std::function<void(MadeMask)> deliver) : deliver_(std::move(deliver)) {}

MaskWorkers::~MaskWorkers() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  woken_.notify_all();
  for (Thread& worker : workers_) worker.thread.join();
}

void MaskWorkers::start(std::vector<MaskTask>& tasks) {
  std::unique_lock lock(mutex_);
  for (MaskTask& task : tasks) {
    const bool can_wait = task.was_slow || task.tokens.empty();
    tasks_.insert(can_wait ? tasks_.end() : tasks_.begin(), std::move(task));
  }
  tasks.clear();
  if (tasks_.empty()) return;
  if (usual_threads_ == 0) usual_threads_ = std::clamp(usable_cores(allowed_cpus()) - 1, 2, kMostUsualThreads);
  const std::size_t wanted = std::min(tasks_.size(), usual_threads_);
  const auto held = std::ranges::count_if(workers_, [long_ago = Clock::now() - kSlowMask](const Thread& worker) {
    return worker.busy_since && *worker.busy_since < long_ago;
  });
  while (workers_.size() < std::min(wanted + held, kMostThreads)) {
    Thread& worker = workers_.emplace_back();
    try {
      worker.thread = std::thread([this, &worker] { run(worker); });
    } catch (const std::system_error&) {
      workers_.pop_back();  // The next call tries again.
      break;
    }
  }
  const bool wants_all = wanted == workers_.size();
  lock.unlock();
  if (wants_all) return woken_.notify_all();
  for (std::size_t count = 0; count < wanted; ++count) woken_.notify_one();
}

void MaskWorkers::run(Thread& self) {
  std::unique_lock lock(mutex_);
  while (true) {
    self.busy_since.reset();
    woken_.wait(lock, [this] { return stopping_ || !tasks_.empty(); });
    if (stopping_) return;
    MaskTask task = std::move(tasks_.front());
    tasks_.pop_front();
    self.busy_since = Clock::now();
    lock.unlock();
    if (!task.tokens.empty()) deliver_(make_mask(task));
    task.state.reset();
    lock.lock();
  }
}

}  // namespace tailrace
