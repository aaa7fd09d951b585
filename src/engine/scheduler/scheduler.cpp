#include "engine/scheduler/scheduler.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <utility>

#include "device/batch.h"

namespace tailrace {

Scheduler::Scheduler(const SchedulerLimits& limits, DraftPolicy policy, PromptCost prompt_cost)
    : prompt_rows_(limits.prompt_rows),
      max_drafts_(limits.max_drafts),
      session_len_(limits.session_len),
      policy_(std::move(policy)),
      prompt_cost_(std::move(prompt_cost)),
      cache_(limits),
      images_(limits.tiles),
      free_slots_(limits.sequences) {
  std::iota(free_slots_.rbegin(), free_slots_.rend(), 0);
}

void Scheduler::add(RequestId id, SequenceSpec spec) {
  Sequence& sequence = sequences_[id];
  sequence.tokens = std::move(spec.tokens);
  sequence.page_contexts = std::move(spec.page_contexts);
  sequence.final_length = sequence.length() + std::max(spec.max_new_tokens - 1, 0);
  sequence.first_late = sequence.length() - 1 + std::min(spec.early_draws, spec.max_new_tokens);
  sequence.restart_length = spec.restart_length;
  sequence.restarted_context = std::move(spec.restarted_context);
  sequence.id = id;
  sequence.caller = spec.caller;
  sequence.arrival = arrivals_++;
  sequence.streams = spec.streams;
  sequence.draws_on_host = spec.draws_on_host;
  sequence.generates = spec.max_new_tokens > 0;
  sequence.next_output = spec.prompt_outputs ? 0 : sequence.length() - 1;
  sequence.images = ImageManager::Tracked(std::move(spec.images));
  Caller& caller = callers_[sequence.caller];
  sequence.owner = &caller;
  if (caller.sequences++ == 0) caller.turn = turns_++;
  join_line(sequence);
}

void Scheduler::plan(StepPlan& step) {
  retire_completed();
  restart_outgrown();
  const bool preempted = grow_running();
  new_followers_ = 0;
  make_room();

  grants_.clear();
  step.tiles.clear();
  images_.begin_step();
  RowBudget budget = row_budget();
  const auto take_rows = [&](Sequence* sequence) {
    if (sequence->awaits_mask || sequence->load != 0) return;
    const int behind = sequence->behind();
    const int rows = images_.claim(sequence->id, sequence->images, sequence->computed,
                                   behind > 1 ? prompt_rows_for(*sequence, budget) : behind, step.tiles);
    if (behind > 1) budget.spend(sequence->computed, rows);
    if (rows > 0) grants_.push_back({sequence, rows});
  };
  std::ranges::for_each(running_, take_rows);
  CacheManager::Demand owed = line_.empty() ? CacheManager::Demand{} : pages_owed();
  // Even with no rows left, followers ask for their snapshots in time, and loads begin.
  while (!preempted) {
    Sequence* next = next_to_start(!free_slots_.empty());
    if (next == nullptr || !admit(*next, owed, budget.is_spent())) break;
    take_rows(next);
  }
  for (Grant& grant : grants_) {
    const int start = grant.sequence->computed;
    grant.rows = StateManager::chunk_end(grant.sequence->states, start, start + grant.rows) - start;
  }

  step.runs_drafter = grant_drafts();
  step.chunks.clear();
  step.tokens.clear();
  step.image_rows.clear();
  step.sees_ahead.clear();
  step.pages.clear();
  for (const bool one_row : {true, false}) {
    for (const Grant& grant : grants_) {
      if ((grant.rows == 1) == one_row) write_chunk(grant, step);
    }
  }
  cache_.tier().plan(step, cache_.columns());
}

// A caller that waits for all its replies at once loses nothing by long steps.
RowBudget Scheduler::row_budget() const {
  RowBudget budget(prompt_rows_);
  int decoding = 0;
  bool is_watched = callers_.size() > 1;
  for (const Sequence* sequence : running_) {
    if (sequence->behind() != 1 || sequence->load != 0) continue;
    ++decoding;
    is_watched = is_watched || sequence->streams;
  }
  if (prompt_cost_ && decoding > 0 && is_watched) budget.pace(prompt_cost_, decoding);
  return budget;
}

// A step's first prompt has the whole limit, which holds any image, so only the pace can be in its way.
int Scheduler::prompt_rows_for(const Sequence& sequence, RowBudget& budget) const {
  const int start = sequence.computed;
  const int offered = budget.offer(start, sequence.behind());
  if (offered == 0) return 0;
  const RowSpan last = images_.rows_seen_with(sequence.images, start + offered - 1);
  if (last.end() == start + offered) return offered;
  budget.close();
  if (last.first > start) return last.first - start;
  return budget.is_untouched() ? last.end() - start : 0;
}

void Scheduler::end_transfer(bool succeeded) {
  const HostTier::EndedLoad ended = cache_.tier().end_transfer(succeeded);
  if (ended.load == 0) return;
  const auto found = std::ranges::find(running_, ended.load, &Sequence::load);
  if (found == running_.end()) return;
  if (ended.succeeded) {
    cache_.loaded(**found);
  } else {
    put_back(**found);
  }
}

void Scheduler::append(const Chunk& chunk, std::span<const std::int32_t> tokens) {
  Sequence& sequence = sequences_.at(chunk.request);
  sequence.tokens.insert(sequence.tokens.end(), tokens.begin(), tokens.end());
  const int rejected = chunk.draw_count() - static_cast<int>(tokens.size());
  sequence.pending -= chunk.draw_count();
  sequence.next_output -= rejected;
  if (sequence.slot >= 0) sequence.computed -= rejected;
}

void Scheduler::redo_draws(const Chunk& chunk) {
  append(chunk, {});
  Sequence& sequence = sequences_.at(chunk.request);
  sequence.is_in_slot = false;
  sequence.repeats_row = true;
  sequence.awaits_mask = true;
}

void Scheduler::mask_arrived(RequestId id, bool was_slow) {
  Sequence& sequence = sequences_.at(id);
  sequence.has_slow_masks = std::exchange(sequence.awaits_mask, false) && was_slow;
}

void Scheduler::remove(RequestId id) {
  Sequence& sequence = sequences_.at(id);
  if (sequence.slot >= 0) {
    cache_.confirm(sequence);
    release(sequence);
    std::erase(running_, &sequence);
  } else if (!sequence.is_retired) {
    leave_line(sequence);
  }
  if (--sequence.owner->sequences == 0) callers_.erase(sequence.caller);
  sequences_.erase(id);
}

void Scheduler::discard(RequestId id) {
  Sequence& sequence = sequences_.at(id);
  cache_.confirm(sequence);
  cache_.forget(sequence);
  remove(id);
}

void Scheduler::retire_completed() {
  std::erase_if(running_, [this](Sequence* sequence) {
    cache_.confirm(*sequence);
    if (sequence->load == 0) dismiss_followers(*sequence, sequence->indexed_blocks);
    if (sequence->computed < sequence->final_length) return false;
    release(*sequence);
    sequence->is_retired = true;
    return true;
  });
}

void Scheduler::restart_outgrown() {
  for (std::size_t index = running_.size(); index-- > 0;) {
    Sequence& sequence = *running_[index];
    if (sequence.restart_length == 0 || sequence.computed < sequence.restart_length) continue;
    put_back(sequence);
    sequence.page_contexts.front() = std::move(sequence.restarted_context);
    sequence.restart_length = 0;
    sequence.has_restarted = true;
  }
}

// Gives each running sequence the pages for its next step. Returns whether that took a preemption.
bool Scheduler::grow_running() {
  const std::int64_t before = preemptions_;
  for (std::size_t index = 0; index < running_.size();) {
    if (cache_.reserve(*running_[index])) {
      ++index;
    } else {
      preempt(*youngest_of_busiest());
      index = 0;
    }
  }
  return preemptions_ > before;
}

Scheduler::Sequence* Scheduler::youngest_of_busiest() const {
  return *std::max_element(running_.rbegin(), running_.rend(), [](const Sequence* one, const Sequence* other) {
    return one->owner->running < other->owner->running;
  });
}

void Scheduler::preempt(Sequence& sequence) {
  put_back(sequence);
  ++preemptions_;
}

void Scheduler::put_back(Sequence& sequence) {
  release(sequence);
  std::erase(running_, &sequence);
  join_line(sequence);
}

// Drafts stop short of the last early draw, of the last before a restart and of the last of all. So the next plan,
// which does not know how many are kept, still knows whether those are behind it.
int Scheduler::most_drafts(const Sequence& sequence) const {
  if (!sequence.is_in_slot || sequence.has_slow_masks) return 0;
  int edge = sequence.computed < sequence.first_late ? sequence.first_late : sequence.final_length;
  if (sequence.restart_length > 0) edge = std::min(edge, sequence.restart_length);
  return std::clamp(edge - sequence.computed - 2, 0, max_drafts_);
}

// A step with a prompt has no cheap rows. Returns whether a learned drafter runs.
bool Scheduler::grant_drafts() {
  const auto decodes = [](const Grant& grant) { return grant.rows == 1; };
  if (max_drafts_ == 0 || grants_.empty() || !std::ranges::all_of(grants_, decodes)) return false;
  offers_.clear();
  for (const Grant& grant : grants_) {
    const Sequence& sequence = *grant.sequence;
    offers_.push_back({sequence.id, sequence.computed, sequence.pending, most_drafts(sequence)});
  }
  const bool runs_drafter = policy_(offers_);
  for (std::size_t index = 0; index < grants_.size(); ++index) {
    Grant& grant = grants_[index];
    Sequence& sequence = *grant.sequence;
    // With a page for the row after them too, drafts never make a sequence preempt itself.
    const int drafts = offers_[index].drafts;
    if (drafts > 0 && cache_.extend(sequence, sequence.length() + drafts + 1, cache_.columns())) grant.drafts = drafts;
    const int reach = sequence.length() + grant.drafts + kDrafterRows;
    grant.has_draft_pages = runs_drafter && sequence.generates && sequence.behind() == 1 && reach <= session_len_ &&
                            cache_.extend(sequence, reach, 1);
  }
  return runs_drafter;
}

void Scheduler::write_chunk(const Grant& grant, StepPlan& step) {
  Sequence& sequence = *grant.sequence;
  const bool draws = grant.rows == sequence.behind() && sequence.generates;
  const int end = sequence.computed + grant.rows + grant.drafts;
  StateUse states = cache_.states().use(sequence.states, sequence.computed, end, grant.drafts > 0);
  states.replayed = std::exchange(sequence.repeats_row, false) ? -1 : 0;
  const Chunk chunk{.request = sequence.id,
                    .start = sequence.computed,
                    .rows = grant.rows + grant.drafts,
                    .outputs = std::max(end - sequence.next_output, 0),
                    .slot = draws ? sequence.slot : -1,
                    .first_block = static_cast<std::int32_t>(step.pages.size() / cache_.columns()),
                    .resumes = sequence.is_in_slot,
                    .drafts = grant.drafts,
                    .has_draft_pages = grant.has_draft_pages,
                    .next_token = end < std::ssize(sequence.tokens) ? sequence.tokens[end] : 0,
                    .states = states,
                    .has_restarted = sequence.has_restarted};
  step.chunks.push_back(chunk);
  for (int position = chunk.start; position < end; ++position) {
    step.tokens.push_back(chunk.resumes ? 0 : sequence.tokens[position]);
    step.image_rows.push_back(images_.device_row(sequence.images, position));
    step.sees_ahead.push_back(images_.rows_seen_with(sequence.images, position).end() - 1 - position);
  }
  step.pages.insert(step.pages.end(), sequence.pages.begin(),
                    sequence.pages.begin() + std::ptrdiff_t{chunk.blocks()} * cache_.columns());
  sequence.computed = end;
  sequence.next_output = std::max(sequence.next_output, end);
  sequence.pending += chunk.draw_count();
  sequence.is_in_slot = draws && !sequence.draws_on_host;
  sequence.awaits_mask = draws && (sequence.has_slow_masks || sequence.draws_on_host);
}

void Scheduler::release(Sequence& sequence) {
  cache_.release(sequence);
  dismiss_followers(sequence, std::numeric_limits<int>::max());
  sequence.is_in_slot = sequence.repeats_row = false;
  free_slots_.push_back(std::exchange(sequence.slot, -1));
  update(*sequence.owner, [&] { --sequence.owner->running; });
}

}  // namespace tailrace
