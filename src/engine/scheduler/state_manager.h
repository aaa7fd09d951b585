#pragma once

#include <string>
#include <vector>

#include "device/batch.h"
#include "engine/scheduler/limits.h"
#include "engine/scheduler/page_pool.h"

namespace tailrace {

std::string snapshot_key(PrefixId prefix);

/// Decides which recurrent state each sequence has, and where its prompt leaves snapshots for later ones. A state
/// cannot be rewound, so a cached prefix serves only up to a snapshot. It sees only integers.
class StateManager {
 public:
  /// What a running sequence holds.
  struct Tracked {
    int own = -1;
    /// A snapshot that it starts from, until the step that reads it has been planned.
    int source = -1;
    bool has_read_source = false;
    /// Where it is worth making snapshots, the best place first.
    std::vector<int> wanted;
    /// How many of the first of those other sequences are waiting for.
    int promised = 0;
    /// Those that are made, and not yet in the index.
    std::vector<Snapshot> made;
  };

  explicit StateManager(const SchedulerLimits& limits);

  /// False for a model without any. Nothing then needs a state, and every prefix has one.
  bool exists() const { return pool_.pages() > 0; }
  PagePool& pool() { return pool_; }
  bool has_snapshot(PrefixId prefix) const;
  bool has_room() const { return !exists() || pool_.available() > 0; }

  /// Needs room. The sequence has `length` tokens, and starts after `prefix`, which has a snapshot here unless it is
  /// empty or the caller fills in its own state. An earlier sequence shared its first `shared` tokens.
  void admit(Tracked& tracked, PrefixId prefix, int shared, int length);
  /// Asks for a snapshot of the first `tokens`, which are not yet computed. Returns where there will be one: there, or
  /// if it has been asked too often, earlier or at 0.
  int promise(Tracked& tracked, int tokens) const;
  /// Where a chunk must end if it is to make all the promised snapshots among those positions.
  static int chunk_end(const Tracked& tracked, int start, int end);
  /// For the chunk of those positions.
  StateUse use(Tracked& tracked, int start, int end, bool has_drafts);
  /// Offers the snapshot of the first `tokens`, if it has made one, to later sequences. Returns whether it had.
  bool publish(Tracked& tracked, int tokens, PrefixId prefix);
  /// Gives up a source that has been read, once a later step is being planned.
  void settle(Tracked& tracked);
  void release(Tracked& tracked);

 private:
  bool makes_snapshots_;
  PagePool pool_;
};

}  // namespace tailrace
