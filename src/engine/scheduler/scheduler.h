#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "device/speculation.h"
#include "engine/scheduler/cache_manager.h"
#include "engine/scheduler/image_manager.h"
#include "engine/scheduler/row_budget.h"
#include "engine/scheduler/step_plan.h"

namespace tailrace {

/// A request as the scheduler sees it. Its prompt and new tokens together must fit in the pool, and an image that is
/// seen whole in one step.
struct SequenceSpec {
  /// The prompt, which is not empty.
  std::vector<std::int32_t> tokens;
  int max_new_tokens = 0;
  /// Whether every row of the prompt goes through the head, rather than the last alone.
  bool prompt_outputs = false;
  /// As in `CachedSequence`.
  std::vector<std::string> page_contexts;
  SequenceImages images{};
  /// Sequences that came together, such as a list's, share one.
  std::uint64_t caller = 0;
  /// The rules of drawing change after this many draws, so the host must know which side of them a row is on.
  int early_draws = 0;
  /// Whether its caller reads each token as it comes.
  bool streams = false;
  /// Whether the host overrules each draw. The sequence then sits out from each until `append` and `mask_arrived`.
  bool draws_on_host = false;
  /// If not 0, it is computed anew once it outgrows this length, and the first of its `page_contexts` then changes.
  int restart_length = 0;
  std::string restarted_context{};
};

/// Answers the offers, and returns whether a learned drafter is to run at the step's end.
using DraftPolicy = std::function<bool(std::span<DraftOffer> offers)>;

/// Decides which tokens each step computes: continuous batching with chunked prefill. A chunk ends early at an image
/// tile that its step has no room to encode. It never ends within an image whose rows see each other, though it may
/// start within one, after cached rows that saw it all.
///
/// Callers take turns: the next request to start is the oldest of the caller that has the fewest running, and it may
/// displace one of a caller that has over twice as many. When pages run out, the youngest request of the caller with
/// the most gives up its own. Either is computed again later. The oldest running request is never preempted, so it
/// always advances, unless loads from the host tier hold the pages that it needs.
///
/// Among callers that have as few running, a request whose prefix is on the device may overtake others, each a bounded
/// number of times. One that shares blocks with a running prompt leaves the line until that has computed them.
///
/// A plan counts as done once it is made: steps run in order, so a later one may read what it writes, and may reuse
/// at once the pages and slots that it was the last to use. One plan at most may be awaiting `append` when the next
/// is made. Until then its drafts count as kept, and the next plan holds however many are. Drafts take only pages that
/// are to spare.
class Scheduler {
 public:
  /// Without `prompt_cost`, only the limits bound a step's prompts.
  explicit Scheduler(const SchedulerLimits& limits, DraftPolicy policy = nullptr, PromptCost prompt_cost = nullptr);

  void add(RequestId id, SequenceSpec spec);
  /// Overwrites `step`. It has no chunks only if nothing can be done until the last plan's tokens are appended, a
  /// mask arrives or a transfer ends.
  void plan(StepPlan& step);
  /// Reports the end of the oldest transfer, on every rank.
  void end_transfer(bool succeeded);
  /// Reports the tokens that came of a chunk's draws.
  void append(const Chunk& chunk, std::span<const std::int32_t> tokens);
  /// Takes back the last plan's draws for a sequence that lacked its mask. It then sits out until `mask_arrived`.
  void redo_draws(const Chunk& chunk);
  /// A draw is planned before its mask is there, except for a sequence that has sat out and whose masks stay slow.
  void mask_arrived(RequestId id, bool was_slow);
  bool has_slow_masks(RequestId id) const { return sequences_.at(id).has_slow_masks; }
  /// Every request ends here, whatever its state. Its full pages stay in the prefix index.
  void remove(RequestId id);
  /// Like `remove`, for a request whose pages must not be reused.
  void discard(RequestId id);

  int waiting() const { return waiting_ + following_; }
  std::int64_t preemptions() const { return preemptions_; }
  std::int64_t tiles_encoded() const { return images_.tiles_encoded(); }
  std::int64_t tiles_reused() const { return images_.tiles_reused(); }
  const PagePool& pool() const { return cache_.pool(); }
  const CacheManager::Hits& hits() const { return cache_.hits(); }
  const HostTier& tier() const { return cache_.tier(); }

 private:
  struct Caller;

  struct Sequence : CachedSequence {
    RequestId id = 0;
    std::uint64_t caller = 0;
    Caller* owner = nullptr;
    std::int64_t arrival = 0;
    bool streams = false;
    bool draws_on_host = false;
    /// Whether it draws any token.
    bool generates = false;
    bool awaits_mask = false;
    bool has_slow_masks = false;
    /// Whether its slot has its newest token, or will.
    bool is_in_slot = false;
    /// Whether its next row has been computed once, for a draw that was taken back.
    bool repeats_row = false;
    /// Whether its last step is planned.
    bool is_retired = false;
    /// The position whose draw is the first after the early ones.
    int first_late = 0;
    /// As in `SequenceSpec`, until it has restarted.
    int restart_length = 0;
    std::string restarted_context;
    bool has_restarted = false;
    /// The first position that has yet to go through the head.
    int next_output = 0;
    /// -1 unless running.
    int slot = -1;
    ImageManager::Tracked images;

    int times_overtaken = 0;
    int times_following = 0;
    /// The running sequence for whose first `awaited_blocks` it has left the line, or null.
    Sequence* leader = nullptr;
    int awaited_blocks = 0;
    /// Those that it leads, by their awaited blocks and arrival.
    std::map<std::pair<int, std::int64_t>, Sequence*> followers;
  };

  struct Caller {
    int sequences = 0;
    int running = 0;
    /// By arrival.
    std::map<std::int64_t, Sequence*> waiting;
    /// When it came, or last went to the back of the line.
    std::int64_t turn = 0;
  };

  struct Grant {
    Sequence* sequence;
    int rows;
    int drafts = 0;
    bool has_draft_pages = false;
  };

  void retire_completed();
  void restart_outgrown();
  bool grow_running();
  Sequence* youngest_of_busiest() const;
  void preempt(Sequence& sequence);
  void put_back(Sequence& sequence);
  RowBudget row_budget() const;
  int prompt_rows_for(const Sequence& sequence, RowBudget& budget) const;
  int most_drafts(const Sequence& sequence) const;
  bool grant_drafts();
  void write_chunk(const Grant& grant, StepPlan& step);
  void release(Sequence& sequence);

  // In admission.cpp.
  void update(Caller& caller, const std::function<void()>& change);
  void join_line(Sequence& sequence);
  void leave_line(Sequence& sequence);
  void make_room();
  CacheManager::Demand pages_owed() const;
  Sequence* next_to_start(bool may_overtake);
  Sequence* find_resident();
  bool follow_a_leader(Sequence& sequence);
  void dismiss_followers(Sequence& leader, int blocks);
  bool admit(Sequence& sequence, CacheManager::Demand& owed, bool only_to_load);

  int prompt_rows_;
  int max_drafts_;
  int session_len_;
  DraftPolicy policy_;
  PromptCost prompt_cost_;
  CacheManager cache_;
  ImageManager images_;
  std::unordered_map<RequestId, Sequence> sequences_;
  std::unordered_map<std::uint64_t, Caller> callers_;
  /// In order of admission. A sequence whose last step is planned neither runs nor waits.
  std::vector<Sequence*> running_;
  /// The callers that have sequences waiting, by how many they have running and then by turn.
  std::map<std::pair<int, std::int64_t>, Caller*> line_;
  std::int64_t turns_ = 0;
  std::int64_t arrivals_ = 0;
  int waiting_ = 0;
  int following_ = 0;
  /// In the plan under way.
  int new_followers_ = 0;
  /// Those ahead of the sequence that `next_to_start` gave.
  std::vector<Sequence*> overtaken_;
  std::vector<int> free_slots_;
  std::vector<Grant> grants_;
  std::vector<DraftOffer> offers_;
  std::int64_t preemptions_ = 0;
};

}  // namespace tailrace
