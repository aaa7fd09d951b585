#include "engine/outbox.h"

#include <algorithm>
#include <limits>
#include <utility>

namespace tailrace {
namespace {

// An endless timeout would overflow the clock.
constexpr std::chrono::duration<double> kLongestWait = std::chrono::hours(24 * 365);

}  // namespace

void Outbox::post(std::vector<Update>& updates) {
  if (updates.empty()) return;
  {
    const std::lock_guard lock(mutex_);
    for (Update& update : updates) {
      const RequestId id = update.request_id;
      if (!ignored_.contains(id)) {
        Update& merged = updates_[id];
        merged.request_id = id;
        merged.extend(std::move(update));
      } else if (update.finish_reason != FinishReason::none) {
        ignored_.erase(id);
      }
    }
  }
  updates.clear();
  posted_.notify_all();
}

void Outbox::close() {
  const std::lock_guard lock(mutex_);
  closed_ = true;
  posted_.notify_all();
}

std::vector<Update> Outbox::take_all(std::chrono::duration<double> timeout, std::size_t most_listed) {
  std::unique_lock reader_lock(reader_mutex_);
  std::map<RequestId, Update> taken;
  {
    std::unique_lock lock(mutex_);
    if (timeout.count() > 0 && backlog_.empty()) {
      reader_lock.unlock();
      posted_.wait_for(lock, std::min(timeout, kLongestWait), [this] { return closed_ || !updates_.empty(); });
    }
    taken.swap(updates_);
  }
  if (!reader_lock) reader_lock.lock();
  std::vector<Update> updates;
  updates.reserve(taken.size());
  for (auto& [id, update] : taken) {
    if (const auto earlier = backlog_.find(id); earlier != backlog_.end()) {
      earlier->second.extend(std::move(update));
    } else if (most_listed > 0 && update.listed() > 0) {
      backlog_.emplace(id, std::move(update));
    } else {
      updates.push_back(std::move(update));
    }
  }
  take_from_backlog(most_listed > 0 ? most_listed : std::numeric_limits<std::size_t>::max(), updates);
  return updates;
}

void Outbox::take_from_backlog(std::size_t most_listed, std::vector<Update>& updates) {
  for (std::size_t room = most_listed; room > 0 && !backlog_.empty();) {
    auto next = backlog_.lower_bound(next_in_backlog_);
    if (next == backlog_.end()) next = backlog_.begin();
    next_in_backlog_ = next->first + 1;
    Update& update = next->second;
    // Rows of logits must come with their tokens, as a reader may stop at any.
    const bool has_rows = !update.logits.empty() || !update.hidden_states.empty();
    if (update.listed() > room && !has_rows && update.top_logprobs.size() + update.prompt_top_logprobs.size() > 1) {
      updates.push_back(update.split(room));
      return;
    }
    room -= std::min(room, update.listed());
    updates.push_back(std::move(update));
    backlog_.erase(next);
  }
}

Update Outbox::take(RequestId id) {
  std::unique_lock lock(mutex_);
  posted_.wait(lock, [&] { return updates_.contains(id); });
  return std::move(updates_.extract(id).mapped());
}

void Outbox::ignore(RequestId id) {
  const std::lock_guard lock(mutex_);
  const auto present = updates_.extract(id);
  if (!present || present.mapped().finish_reason == FinishReason::none) ignored_.insert(id);
}

}  // namespace tailrace
