#include "engine/scheduler/state_manager.h"

#include <algorithm>
#include <ranges>
#include <span>
#include <string>
#include <type_traits>
#include <utility>

namespace tailrace {
namespace {

/// A prompt's last tokens open the reply, and the next turn often has others there, as when it drops the reasoning.
constexpr int kReplyOpening = 16;
/// Bounds what an edit in the middle of a long prompt costs.
constexpr int kSnapshotInterval = 8192;
/// Each may end a chunk early.
constexpr int kMostPromises = 8;

}  // namespace

std::string snapshot_key(PrefixId prefix) {
  std::string key;
  append_bytes(key, prefix);
  return key;
}

StateManager::StateManager(const SchedulerLimits& limits)
    : makes_snapshots_(limits.prefix_caching), pool_(limits.states, limits.max_idle_states) {}

bool StateManager::has_snapshot(PrefixId prefix) const { return !exists() || pool_.find(snapshot_key(prefix)); }

void StateManager::admit(Tracked& tracked, PrefixId prefix, int shared, int length) {
  if (!exists()) return;
  if (const auto snapshot = pool_.find(snapshot_key(prefix))) pool_.share(tracked.source = snapshot->page);
  if (pool_.available() > 0) {
    tracked.own = pool_.allocate();
  } else {
    // The snapshot was the last that nothing held, so it becomes the sequence's own.
    pool_.withdraw(tracked.own = std::exchange(tracked.source, -1));
  }
  if (!makes_snapshots_) return;
  tracked.wanted = {(length - kReplyOpening) / kPageTokens * kPageTokens};
  if (shared != tracked.wanted.front()) tracked.wanted.push_back(shared);
  for (int place = length / kSnapshotInterval * kSnapshotInterval; place > shared; place -= kSnapshotInterval) {
    if (place < tracked.wanted.front()) tracked.wanted.push_back(place);
  }
}

int StateManager::promise(Tracked& tracked, int tokens) const {
  if (!exists()) return tokens;
  int nearest = 0;
  for (const int place : std::span(tracked.wanted).first(tracked.promised)) {
    if (place <= tokens) nearest = std::max(nearest, place);
  }
  if (nearest == tokens || tracked.promised == kMostPromises) return nearest;
  std::erase(tracked.wanted, tokens);
  tracked.wanted.insert(tracked.wanted.begin(), tokens);
  ++tracked.promised;
  return tokens;
}

int StateManager::chunk_end(const Tracked& tracked, int start, int end) {
  constexpr std::size_t kMostSnapshots = std::extent_v<decltype(StateUse::snapshots)>;
  if (tracked.promised == 0) return end;
  std::vector<int> places;
  // The promises do not cost the sequence its own best place, which follows them.
  for (const int place : tracked.wanted | std::views::take(tracked.promised + 1)) {
    if (place > start && place <= end) places.push_back(place);
  }
  std::ranges::sort(places);
  return places.size() > kMostSnapshots ? places[kMostSnapshots - 1] : end;
}

StateUse StateManager::use(Tracked& tracked, int start, int end, bool has_drafts) {
  if (!exists()) return {};
  StateUse states{tracked.own, tracked.source >= 0 ? tracked.source : tracked.own};
  tracked.has_read_source = true;
  auto* next = std::begin(states.snapshots);
  for (const int place : tracked.wanted) {
    if (has_drafts || next == std::end(states.snapshots) || pool_.available() == 0) break;
    if (place > start && place <= end) *next++ = tracked.made.emplace_back(Snapshot{place, pool_.allocate()});
  }
  return states;
}

bool StateManager::publish(Tracked& tracked, int tokens, PrefixId prefix) {
  const auto found = std::ranges::find(tracked.made, tokens, &Snapshot::tokens);
  if (found == tracked.made.end()) return false;
  pool_.publish(found->state, snapshot_key(prefix));
  pool_.release(found->state);
  tracked.made.erase(found);
  return true;
}

void StateManager::settle(Tracked& tracked) {
  if (tracked.source >= 0 && tracked.has_read_source) pool_.release(std::exchange(tracked.source, -1));
}

void StateManager::release(Tracked& tracked) {
  for (const Snapshot& snapshot : tracked.made) pool_.release(snapshot.state);
  for (const int state : {tracked.source, tracked.own}) {
    if (state >= 0) pool_.release(state);
  }
  tracked = {};
}

}  // namespace tailrace
