#include "engine/worker/rank_group.h"

#include <utility>

#include "base/error.h"
#include "engine/host_plan.h"

namespace tailrace {

RankGroup::RankGroup(const Model& model, ChosenDevices chosen) : chosen_(std::move(chosen)) {
  for (std::size_t index = 0; index < chosen_.devices.size(); ++index) {
    const Placement placement{chosen_.devices[index].get(), chosen_.communicators.ranks[index].get()};
    ranks_.push_back(std::make_unique<Rank>(model, placement));
  }
  for (const auto& rank : ranks_) facts_.push_back(rank->facts());
}

MemoryPlan RankGroup::plan(const EngineOptions& options, const Peers& peers) const {
  check_host_memory(options);
  return plan_ranks(facts_, chosen_.places, options, peers.take_smallest);
}

void RankGroup::load_ranks(const LoadProgress& progress) {
  std::vector<WeightLoader*> others;
  for (std::size_t index = 1; index < ranks_.size(); ++index) others.push_back(&ranks_[index]->loader());
  first().loader().load_with(
      others, progress ? progress : [](std::uint64_t, std::uint64_t) {});
}

void RankGroup::load(const MemoryPlan& plan, const LoadProgress& progress, FaultHandler on_fault) {
  plan_ = plan;
  load_ranks(progress);
  for (const auto& rank : ranks_) rank->switch_over(false);
  allocate(false);
  const std::lock_guard lock(mutex_);
  on_fault_ = std::move(on_fault);
}

void RankGroup::replace(const Model& model, Reread reread, bool continues) {
  stop();
  try {
    for (const auto& rank : ranks_) rank->prepare(model, reread);
    load_ranks(nullptr);
  } catch (...) {
    for (const auto& rank : ranks_) rank->abandon_load();
    throw;
  }
  for (const auto& rank : ranks_) rank->switch_over(continues && is_allocated_);
  is_allocated_ = false;
}

void RankGroup::sleep(bool keeps_weights) {
  stop();
  is_allocated_ = false;
  for (const auto& rank : ranks_) rank->sleep(keeps_weights);
}

void RankGroup::allocate(bool forgets) {
  stop();
  for (const auto& rank : ranks_) {
    if (!is_allocated_) rank->allocate(plan_.limits, plan_.lookup_overrules);
    if (forgets && rank->host_cache() != nullptr) rank->host_cache()->restart_count();
  }
  is_allocated_ = true;
  files_->check();
  for (const auto& rank : ranks_) {
    if (rank->index() == 0) continue;
    workers_.push_back(std::make_unique<Worker>(*rank, [this](const std::string& fault) { abort(fault); }));
  }
}

void RankGroup::send_to_workers(const std::shared_ptr<const StepInputs>& step) {
  if (const std::string reason = fault(); !reason.empty()) throw DeviceError(reason);
  for (const auto& worker : workers_) worker->add(step);
}

void RankGroup::send_to_workers(const std::shared_ptr<const TokenMask>& masks) {
  for (const auto& worker : workers_) worker->add(masks);
}

void RankGroup::send_to_workers(const std::shared_ptr<SharedTransfers>& transfers) {
  for (const auto& worker : workers_) worker->add(transfers);
}

void RankGroup::abort(const std::string& reason) {
  std::unique_lock lock(mutex_);
  if (!fault_.empty()) return;
  fault_ = reason;
  const FaultHandler on_fault = on_fault_;
  lock.unlock();
  for (const auto& communicator : chosen_.communicators.ranks) communicator->abort(reason);
  if (on_fault) on_fault(reason);
}

std::string RankGroup::fault() const {
  const std::lock_guard lock(mutex_);
  return fault_;
}

}  // namespace tailrace
