#include "engine/worker/worker.h"

#include <algorithm>
#include <chrono>
#include <exception>
#include <utility>

#include "base/error.h"

namespace tailrace {
namespace {

// Only a fence shows that a GPU has failed, but waiting on one delays the next launch, so it waits until idle.
constexpr std::chrono::milliseconds kLull(100);

}  // namespace

Worker::Worker(Rank& rank, FaultHandler on_fault) : rank_(rank), on_fault_(std::move(on_fault)) {
  for (Slot& slot : slots_) {
    slot.inputs = rank.device().allocate_staging(rank.capacity().input_bytes());
    slot.fence = rank.device().create_fence();
  }
  thread_ = std::thread([this] { run(); });
}

Worker::~Worker() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  woken_.notify_one();
  thread_.join();
  drain(*slots_.front().fence);
}

void Worker::add(std::shared_ptr<const StepInputs> step) { add(Task{std::move(step), nullptr}); }

void Worker::add(std::shared_ptr<SharedTransfers> transfers) { add(Task{nullptr, std::move(transfers)}); }

void Worker::add(Task task) {
  const std::lock_guard lock(mutex_);
  tasks_.push_back(std::move(task));
  woken_.notify_one();
}

void Worker::add(std::shared_ptr<const TokenMask> masks) {
  const std::lock_guard lock(mutex_);
  masks_.push_back(std::move(masks));
  woken_.notify_one();
}

void Worker::run() {
  try {
    while (auto task = next_task()) {
      if (task->step) {
        launch(std::move(task->step));
      } else {
        rank_.host_cache()->start(task->transfers);
      }
    }
    while (finished_ < launched_) finish_oldest();
  } catch (const std::exception& error) {
    on_fault_(concat("Rank ", rank_.index(), " failed: ", error.what()));
  }
}

// Empty once the worker is stopping and has no more.
std::optional<Worker::Task> Worker::next_task() {
  std::unique_lock lock(mutex_);
  const auto has_news = [this] { return stopping_ || !tasks_.empty(); };
  for (HostCache* host = rank_.host_cache(); host != nullptr && host->poll();) {
    if (woken_.wait_for(lock, kBetweenTransferPolls, has_news)) break;
  }
  while (finished_ < launched_ && !woken_.wait_for(lock, kLull, has_news)) {
    lock.unlock();
    finish_oldest();
    lock.lock();
  }
  woken_.wait(lock, has_news);
  if (tasks_.empty()) return std::nullopt;
  Task task = std::move(tasks_.front());
  tasks_.pop_front();
  return task;
}

// Null if the worker is stopping, as rank 0 has failed in mid-step.
std::shared_ptr<const TokenMask> Worker::next_masks() {
  std::unique_lock lock(mutex_);
  woken_.wait(lock, [this] { return stopping_ || !masks_.empty(); });
  if (masks_.empty()) return nullptr;
  auto masks = std::move(masks_.front());
  masks_.pop_front();
  return masks;
}

void Worker::launch(std::shared_ptr<const StepInputs> step) {
  if (launched_ - finished_ == slots_.size()) finish_oldest();
  Slot& slot = slots_[launched_++ % slots_.size()];
  slot.step = std::move(step);
  std::ranges::copy(slot.step->inputs, slot.inputs.get());
  if (!slot.step->tiles.empty()) rank_.encoder()->assist(slot.step->tiles);
  const std::span<const std::byte> staged(slot.inputs.get(), slot.step->inputs.size());
  rank_.run_layers(*slot.step, staged);
  auto* staged_masks = at<std::uint32_t>(slot.inputs, rank_.capacity().mask_offset());
  if (slot.step->mask_words > 0) {
    const auto masks = next_masks();
    if (!masks) throw DeviceError("Rank 0 left a step unfinished.");
    std::ranges::copy(*masks, staged_masks);
  }
  rank_.run_head(*slot.step, staged, staged_masks, nullptr);
  slot.fence->record();
}

void Worker::finish_oldest() { slots_[finished_++ % slots_.size()].fence->wait(); }

}  // namespace tailrace
