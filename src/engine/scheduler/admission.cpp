// The scheduler's line of waiting sequences, and which of them starts next.

#include <algorithm>
#include <utility>

#include "engine/scheduler/scheduler.h"

namespace tailrace {
namespace {

/// How far down the line a resident sequence is looked for, and how often any other may be overtaken.
constexpr int kLookahead = 64;
constexpr int kMostOvertaken = 32;
/// Prompts that each extend the one before would otherwise take a step each.
constexpr int kMostTimesFollowing = 8;
/// Bounds the time that one plan spends on comparing prompts.
constexpr int kMostNewFollowers = 256;

}  // namespace

// Keeps the line in order.
void Scheduler::update(Caller& caller, const std::function<void()>& change) {
  waiting_ -= static_cast<int>(caller.waiting.size());
  if (!caller.waiting.empty()) line_.erase({caller.running, caller.turn});
  change();
  if (!caller.waiting.empty()) line_.emplace(std::pair(caller.running, caller.turn), &caller);
  waiting_ += static_cast<int>(caller.waiting.size());
}

void Scheduler::join_line(Sequence& sequence) {
  update(*sequence.owner, [&] { sequence.owner->waiting.emplace(sequence.arrival, &sequence); });
}

// Or its leader, if it has one.
void Scheduler::leave_line(Sequence& sequence) {
  if (Sequence* leader = std::exchange(sequence.leader, nullptr)) {
    leader->followers.erase({sequence.awaited_blocks, sequence.arrival});
    --following_;
  } else {
    update(*sequence.owner, [&] { sequence.owner->waiting.erase(sequence.arrival); });
  }
}

// Lets in callers who would otherwise wait for another's many sequences to end. It asks for a factor of two, so that
// two callers cannot preempt each other for ever.
void Scheduler::make_room() {
  if (line_.empty() || callers_.size() == 1) return;
  int budget = prompt_rows_;
  for (const Sequence* sequence : running_) budget -= sequence->behind() > 1 ? sequence->behind() : 0;
  while (budget > 0 && !running_.empty()) {
    Sequence* next = next_to_start(false);
    Sequence& displaced = *youngest_of_busiest();
    if (next == nullptr || displaced.owner->running < 2 * (next->owner->running + 1)) return;
    if (CacheManager::Demand owed = pages_owed(); admit(*next, owed, false)) {
      budget -= next->behind();
    } else {
      preempt(displaced);
    }
  }
}

CacheManager::Demand Scheduler::pages_owed() const {
  CacheManager::Demand owed;
  for (const Sequence* sequence : running_) cache_.add_growth(*sequence, owed);
  return owed;
}

// Null if none may start in this step.
Scheduler::Sequence* Scheduler::next_to_start(bool may_overtake) {
  while (!line_.empty() && new_followers_ < kMostNewFollowers) {
    Sequence* next = may_overtake ? find_resident() : nullptr;
    if (next == nullptr) {
      overtaken_.clear();
      next = line_.begin()->second->waiting.begin()->second;
    }
    if (next->pending > 0) return nullptr;  // It was preempted just now, and its last token is in a slot that it lost.
    if (!follow_a_leader(*next)) return next;
  }
  return nullptr;
}

// Such a sequence costs little now, and would lose its pages to those ahead of it.
Scheduler::Sequence* Scheduler::find_resident() {
  overtaken_.clear();
  for (const auto& [place, caller] : line_) {
    if (caller->running > line_.begin()->second->running) break;
    for (const auto& [arrival, sequence] : caller->waiting) {
      if (cache_.is_resident(*sequence, sequence->next_output)) return sequence;
      if (sequence->times_overtaken == kMostOvertaken || std::ssize(overtaken_) == kLookahead) return nullptr;
      overtaken_.push_back(sequence);
    }
  }
  return nullptr;
}

bool Scheduler::follow_a_leader(Sequence& sequence) {
  if (sequence.times_following == kMostTimesFollowing) return false;
  Sequence* leader = nullptr;
  int shared = 0;
  for (Sequence* other : running_) {
    const int blocks = cache_.shared_blocks(sequence, sequence.next_output, *other);
    if (blocks <= shared) continue;
    leader = other;
    shared = blocks;
  }
  if (leader == nullptr) return false;
  sequence.awaited_blocks = cache_.follow(sequence, sequence.next_output, *leader, shared);
  if (sequence.awaited_blocks == 0) return false;
  leave_line(sequence);
  sequence.leader = leader;
  leader->followers.emplace(std::pair(sequence.awaited_blocks, sequence.arrival), &sequence);
  ++sequence.times_following;
  ++following_;
  ++new_followers_;
  return true;
}

// Those that wait for no more than so many blocks take their old places in the line.
void Scheduler::dismiss_followers(Sequence& leader, int blocks) {
  while (!leader.followers.empty() && leader.followers.begin()->second->awaited_blocks <= blocks) {
    Sequence& follower = *leader.followers.begin()->second;
    leave_line(follower);
    join_line(follower);
  }
}

// A sequence starts only if there are pages for its whole prompt, and every sequence that may grow can still have
// one more. So a page's worth of steps passes between an admission and the next preemption.
bool Scheduler::admit(Sequence& sequence, CacheManager::Demand& owed, bool only_to_load) {
  if (free_slots_.empty() || !cache_.admit(sequence, sequence.next_output, owed, only_to_load)) return false;
  for (Sequence* other : overtaken_) ++other->times_overtaken;
  sequence.slot = free_slots_.back();
  free_slots_.pop_back();
  running_.push_back(&sequence);
  Caller& caller = *sequence.owner;
  update(caller, [&] {
    caller.waiting.erase(sequence.arrival);
    ++caller.running;
    // A lone request keeps its place, for the case that it is preempted.
    if (!caller.waiting.empty()) caller.turn = turns_++;
  });
  return true;
}

}  // namespace tailrace
