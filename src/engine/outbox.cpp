#include "engine/outbox.h"

#include <algorithm>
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

std::vector<Update> Outbox::take_all(std::chrono::duration<double> timeout) {
  std::map<RequestId, Update> taken;
  {
    std::unique_lock lock(mutex_);
    if (timeout.count() > 0) {
      posted_.wait_for(lock, std::min(timeout, kLongestWait), [this] { return closed_ || !updates_.empty(); });
    }
    taken.swap(updates_);
  }
  std::vector<Update> updates;
  updates.reserve(taken.size());
  for (auto& [id, update] : taken) updates.push_back(std::move(update));
  return updates;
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
