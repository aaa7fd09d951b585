#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "engine/page_pool.h"
#include "engine/step_plan.h"
#include "engine/tile_pool.h"

namespace tailrace {

struct SchedulerLimits {
  int sequences = 0;
  /// A step's rows, besides one for each sequence that is a single token behind.
  int prompt_rows = 0;
  int pages = 0;
  int max_idle_pages = 0;
  bool prefix_caching = false;
  TileLimits tiles{};
};

/// A request as the scheduler sees it. Its prompt and new tokens together must fit in the pool.
struct SequenceSpec {
  /// The prompt, which is not empty.
  std::vector<std::int32_t> tokens;
  int max_new_tokens = 0;
  /// Whether every row of the prompt goes through the head, rather than the last alone.
  bool prompt_outputs = false;
  /// By page, from the first: what decides its contents besides tokens. Later pages have none.
  std::vector<std::string> page_contexts;
  std::vector<TileNeed> tiles{};
  /// By position, from the first: a row of the table that `tiles` would make, or -1. Later positions have none.
  std::vector<std::int32_t> image_rows{};
  /// Sequences that came together, such as a list's, share one.
  std::uint64_t caller = 0;
};

/// Decides which tokens each step computes, and in which pages. A chunk ends early at a tile that its step has no room
/// to encode.
///
/// Callers take turns: the next request to start is the oldest of the caller that has the fewest running, and it may
/// displace one of a caller that has over twice as many. When pages run out, the youngest request of the caller with
/// the most gives up its own. Either is computed again later. Neither is ever the oldest that runs, which so always
/// advances.
///
/// A plan counts as done once it is made: steps run in order, so a later one may read what it writes, and may reuse
/// at once the pages and slots that it was the last to use. One plan at most may be awaiting `append` when the next
/// is made.
class Scheduler {
 public:
  explicit Scheduler(const SchedulerLimits& limits);

  void add(RequestId id, SequenceSpec spec);
  /// Overwrites `step`. It has no chunks only if nothing can be done until the last plan's tokens are appended or a
  /// mask arrives.
  void plan(StepPlan& step);
  /// Reports a token that a plan drew.
  void append(RequestId id, std::int32_t token);
  /// Takes back the last plan's draw for a sequence that lacked its mask. It then sits out until `mask_arrived`.
  void redo_draw(RequestId id);
  /// A draw is planned before its mask is there, except for a sequence that has sat out and whose masks stay slow.
  void mask_arrived(RequestId id, bool was_slow);
  bool has_slow_masks(RequestId id) const { return sequences_.at(id).has_slow_masks; }
  /// Every request ends here, whatever its state. Its full pages stay in the prefix index.
  void remove(RequestId id);
  /// Like `remove`, for a request whose pages must not be reused.
  void discard(RequestId id);

  int waiting() const { return waiting_; }
  std::int64_t preemptions() const { return preemptions_; }
  std::int64_t tiles_encoded() const { return tiles_encoded_; }
  std::int64_t tiles_reused() const { return tiles_reused_; }
  const PagePool& pool() const { return pool_; }

 private:
  struct Caller;

  struct Sequence : SequenceSpec {
    RequestId id = 0;
    Caller* owner = nullptr;
    int prompt_length = 0;
    /// Tokens drawn by a plan and not yet appended.
    int pending = 0;
    bool awaits_mask = false;
    bool has_slow_masks = false;
    /// Positions whose keys and values are in `pages`.
    int computed = 0;
    /// The first position that has yet to go through the head.
    int next_output = 0;
    /// Positions to compute in all; the last token drawn is never fed back.
    int final_length = 0;
    /// -1 unless running.
    int slot = -1;
    std::vector<std::int32_t> pages;
    /// The leading pages that came from the index or were offered to it, and the prefix that they make.
    int indexed_pages = 0;
    PrefixId prefix = kEmptyPrefix;
    /// By entry of `tiles`: its first tile's place in the sequence's own table, and its slot when last claimed, or -1.
    std::vector<std::int32_t> first_tiles;
    std::vector<std::int32_t> tile_slots;

    int image_row(int position) const { return position < std::ssize(image_rows) ? image_rows[position] : -1; }
    int length() const { return static_cast<int>(tokens.size()) + pending; }
    int behind() const { return length() - computed; }
    /// Whether it may outgrow a list of that many pages.
    bool outgrows(int page_count) const;
    std::string key_of_page(int page, PrefixId before) const;
  };

  struct Caller {
    int sequences = 0;
    int running = 0;
    /// Oldest first, and all younger than those that run.
    std::deque<Sequence*> waiting;
    /// When it came, or last went to the back of the line.
    std::int64_t turn = 0;
  };

  struct Share {
    Sequence* sequence;
    int rows;
  };

  void retire_completed();
  bool grow_running();
  void make_room();
  Sequence* youngest_of_busiest() const;
  void preempt(Sequence& sequence);
  int spare_pages_owed() const;
  bool admit_next(int& spare_pages_owed);
  template <typename Change>
  void update(Caller& caller, const Change& change);
  int tile_of_row(const Sequence& sequence, int row) const;
  int claim_tiles(Sequence& sequence, int rows, StepPlan& step);
  std::int32_t device_image_row(const Sequence& sequence, int position) const;
  void write_chunk(const Share& share, StepPlan& step);
  std::vector<PrefixIndex::Entry> cached_pages(const Sequence& sequence, int tokens) const;
  void publish(Sequence& sequence);
  void release(Sequence& sequence);

  SchedulerLimits limits_;
  PagePool pool_;
  TilePool tile_pool_;
  std::unordered_map<RequestId, Sequence> sequences_;
  std::unordered_map<std::uint64_t, Caller> callers_;
  /// In order of admission. A sequence whose last step is planned neither runs nor waits.
  std::vector<Sequence*> running_;
  /// The callers that have sequences waiting, by how many they have running and then by turn.
  std::map<std::pair<int, std::int64_t>, Caller*> line_;
  std::int64_t turns_ = 0;
  int waiting_ = 0;
  std::vector<int> free_slots_;
  std::vector<Share> shares_;
  std::int64_t preemptions_ = 0;
  std::int64_t tiles_encoded_ = 0;
  std::int64_t tiles_reused_ = 0;
};

}  // namespace tailrace
