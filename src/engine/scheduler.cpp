#include "engine/scheduler.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/arithmetic.h"
#include "device/batch.h"
#include "layers/image_layout.h"

namespace tailrace {
namespace {

int pages_for(int tokens) { return ceil_div(tokens, kPageTokens); }

}  // namespace

bool Scheduler::Sequence::outgrows(int page_count) const { return pages_for(final_length) > page_count; }

std::string Scheduler::Sequence::key_of_page(int page, PrefixId before) const {
  const std::string_view context = page < std::ssize(page_contexts) ? page_contexts[page] : std::string_view();
  return page_key(before, std::span(tokens).subspan(static_cast<std::size_t>(page) * kPageTokens, kPageTokens),
                  context);
}

Scheduler::Scheduler(const SchedulerLimits& limits)
    : limits_(limits),
      pool_(limits.pages, limits.max_idle_pages),
      tile_pool_(limits.tiles),
      free_slots_(limits.sequences) {
  std::iota(free_slots_.rbegin(), free_slots_.rend(), 0);
}

// Keeps the line in order.
template <typename Change>
void Scheduler::update(Caller& caller, const Change& change) {
  waiting_ -= static_cast<int>(caller.waiting.size());
  if (!caller.waiting.empty()) line_.erase({caller.running, caller.turn});
  change();
  if (!caller.waiting.empty()) line_.emplace(std::pair(caller.running, caller.turn), &caller);
  waiting_ += static_cast<int>(caller.waiting.size());
}

void Scheduler::add(RequestId id, SequenceSpec spec) {
  Sequence& sequence = sequences_[id];
  static_cast<SequenceSpec&>(sequence) = std::move(spec);
  sequence.id = id;
  sequence.prompt_length = sequence.length();
  sequence.next_output = sequence.prompt_outputs ? 0 : sequence.prompt_length - 1;
  sequence.final_length = sequence.prompt_length + std::max(sequence.max_new_tokens - 1, 0);
  int tiles = 0;
  for (const TileNeed& need : sequence.tiles) sequence.first_tiles.push_back(std::exchange(tiles, tiles + need.tiles));
  sequence.tile_slots.assign(sequence.tiles.size(), -1);
  Caller& caller = callers_[sequence.caller];
  sequence.owner = &caller;
  if (caller.sequences++ == 0) caller.turn = turns_++;
  update(caller, [&] { caller.waiting.push_back(&sequence); });
}

void Scheduler::plan(StepPlan& step) {
  retire_completed();
  const bool preempted = grow_running();
  make_room();

  shares_.clear();
  step.tiles.clear();
  tile_pool_.begin_step();
  int budget = limits_.prompt_rows;
  const auto take_rows = [&](Sequence* sequence) {
    if (sequence->awaits_mask) return;
    const int behind = sequence->behind();
    const int rows = claim_tiles(*sequence, behind > 1 ? std::min(behind, budget) : behind, step);
    if (behind > 1) budget -= rows;
    if (rows > 0) shares_.push_back({sequence, rows});
  };
  std::ranges::for_each(running_, take_rows);
  int owed = line_.empty() ? 0 : spare_pages_owed();
  while (!preempted && budget > 0 && admit_next(owed)) take_rows(running_.back());

  step.chunks.clear();
  step.tokens.clear();
  step.image_rows.clear();
  step.pages.clear();
  for (const bool one_row : {true, false}) {
    for (const Share& share : shares_) {
      if ((share.rows == 1) == one_row) write_chunk(share, step);
    }
  }
}

void Scheduler::append(RequestId id, std::int32_t token) {
  Sequence& sequence = sequences_.at(id);
  sequence.tokens.push_back(token);
  --sequence.pending;
}

void Scheduler::redo_draw(RequestId id) {
  Sequence& sequence = sequences_.at(id);
  --sequence.computed;
  --sequence.next_output;
  --sequence.pending;
  sequence.awaits_mask = true;
}

void Scheduler::mask_arrived(RequestId id, bool was_slow) {
  Sequence& sequence = sequences_.at(id);
  sequence.has_slow_masks = std::exchange(sequence.awaits_mask, false) && was_slow;
}

void Scheduler::remove(RequestId id) {
  Sequence& sequence = sequences_.at(id);
  if (sequence.slot >= 0) {
    publish(sequence);
    release(sequence);
    std::erase(running_, &sequence);
  } else if (sequence.next_output < sequence.final_length) {
    auto& waiting = sequence.owner->waiting;
    update(*sequence.owner, [&] { waiting.erase(std::ranges::find(waiting, &sequence)); });
  }
  if (--sequence.owner->sequences == 0) callers_.erase(sequence.caller);
  sequences_.erase(id);
}

void Scheduler::discard(RequestId id) {
  Sequence& sequence = sequences_.at(id);
  publish(sequence);
  // By key, since the sequence may have given its pages up already.
  for (const auto& entry : cached_pages(sequence, static_cast<int>(sequence.tokens.size()))) pool_.withdraw(entry.page);
  remove(id);
}

void Scheduler::retire_completed() {
  std::erase_if(running_, [this](Sequence* sequence) {
    publish(*sequence);
    if (sequence->computed < sequence->final_length) return false;
    release(*sequence);
    return true;
  });
}

// Gives each running sequence the pages for all its tokens. Returns whether that took a preemption.
bool Scheduler::grow_running() {
  const std::int64_t before = preemptions_;
  for (std::size_t index = 0; index < running_.size();) {
    Sequence& sequence = *running_[index];
    if (std::ssize(sequence.pages) >= pages_for(sequence.length())) {
      ++index;
    } else if (pool_.available() > 0) {
      sequence.pages.push_back(pool_.allocate());
    } else {
      preempt(*youngest_of_busiest());
      index = 0;
    }
  }
  return preemptions_ > before;
}

// Lets in callers who would otherwise wait for another's many sequences to end. The gap that this asks for keeps two
// lists from displacing each other for ever.
void Scheduler::make_room() {
  if (line_.empty() || callers_.size() == 1) return;
  int budget = limits_.prompt_rows;
  for (const Sequence* sequence : running_) budget -= sequence->behind() > 1 ? sequence->behind() : 0;
  while (budget > 0 && !line_.empty() && !running_.empty()) {
    const Caller& next = *line_.begin()->second;
    Sequence& displaced = *youngest_of_busiest();
    if (displaced.owner->running < 2 * (next.running + 1) || next.waiting.front()->pending > 0) return;
    if (int owed = spare_pages_owed(); admit_next(owed)) {
      budget -= running_.back()->behind();
    } else {
      preempt(displaced);
    }
  }
}

Scheduler::Sequence* Scheduler::youngest_of_busiest() const {
  return *std::max_element(running_.rbegin(), running_.rend(), [](const Sequence* one, const Sequence* other) {
    return one->owner->running < other->owner->running;
  });
}

void Scheduler::preempt(Sequence& sequence) {
  release(sequence);
  std::erase(running_, &sequence);
  update(*sequence.owner, [&] { sequence.owner->waiting.push_front(&sequence); });
  ++preemptions_;
}

int Scheduler::spare_pages_owed() const {
  return static_cast<int>(std::ranges::count_if(
      running_, [](const Sequence* sequence) { return sequence->outgrows(static_cast<int>(sequence->pages.size())); }));
}

// A sequence starts only with the pages for all its tokens, and only if every sequence that may grow can still have
// one more. So a page's worth of steps passes between an admission and the next preemption.
bool Scheduler::admit_next(int& spare_pages_owed) {
  if (line_.empty() || free_slots_.empty()) return false;
  Caller& caller = *line_.begin()->second;
  Sequence& sequence = *caller.waiting.front();
  if (sequence.pending > 0) return false;  // It was preempted just now, and its last token is in a slot that it lost.
  const auto hits = cached_pages(sequence, sequence.next_output);
  const int page_count = pages_for(sequence.length());
  const auto shared = std::ranges::count_if(hits, [this](const auto& hit) { return pool_.is_held(hit.page); });
  const int owed = spare_pages_owed + (sequence.outgrows(page_count) ? 1 : 0);
  if (page_count - shared + owed > pool_.available()) return false;

  spare_pages_owed = owed;
  for (const auto& hit : hits) {
    pool_.share(hit.page);
    sequence.pages.push_back(hit.page);
    sequence.prefix = hit.prefix;
  }
  sequence.indexed_pages = static_cast<int>(hits.size());
  sequence.computed = sequence.indexed_pages * kPageTokens;
  while (std::ssize(sequence.pages) < page_count) sequence.pages.push_back(pool_.allocate());
  sequence.slot = free_slots_.back();
  free_slots_.pop_back();
  running_.push_back(&sequence);
  update(caller, [&] {
    caller.waiting.pop_front();
    ++caller.running;
    // A lone request keeps its place, for the case that it is preempted.
    if (!caller.waiting.empty()) caller.turn = turns_++;
  });
  return true;
}

// The entry of the sequence's `tiles` that makes a row of its table.
int Scheduler::tile_of_row(const Sequence& sequence, int row) const {
  const auto next = std::ranges::upper_bound(sequence.first_tiles, (row - kSeparatorRows) / limits_.tiles.rows);
  return static_cast<int>(next - sequence.first_tiles.begin()) - 1;
}

// Returns how many of the sequence's next `rows` have their tiles in this step.
int Scheduler::claim_tiles(Sequence& sequence, int rows, StepPlan& step) {
  int last_tile = -1;
  for (int offset = 0; offset < rows; ++offset) {
    const int row = sequence.image_row(sequence.computed + offset);
    if (row < kSeparatorRows) continue;
    const int tile = tile_of_row(sequence, row);
    if (std::exchange(last_tile, tile) == tile) continue;
    const auto claim = tile_pool_.claim(sequence.tiles[tile]);
    if (!claim) return offset;
    if (claim->is_new) {
      step.tiles.push_back({sequence.id, tile, claim->slot});
      ++tiles_encoded_;
    } else if (sequence.tile_slots[tile] < 0) {
      ++tiles_reused_;
    }
    sequence.tile_slots[tile] = claim->slot;
  }
  return rows;
}

std::int32_t Scheduler::device_image_row(const Sequence& sequence, int position) const {
  const int row = sequence.image_row(position);
  if (row < kSeparatorRows) return row;
  const int tile = tile_of_row(sequence, row);
  return row + (sequence.tile_slots[tile] - sequence.first_tiles[tile]) * limits_.tiles.rows;
}

void Scheduler::write_chunk(const Share& share, StepPlan& step) {
  Sequence& sequence = *share.sequence;
  const int end = sequence.computed + share.rows;
  const bool draws = end == sequence.length() && sequence.max_new_tokens > 0;
  step.chunks.push_back({.request = sequence.id,
                         .start = sequence.computed,
                         .rows = share.rows,
                         .outputs = std::max(end - sequence.next_output, 0),
                         .slot = draws ? sequence.slot : -1,
                         .first_page = static_cast<std::int32_t>(step.pages.size())});
  for (int position = sequence.computed; position < end; ++position) {
    const bool known = position < std::ssize(sequence.tokens);
    step.tokens.push_back(known ? sequence.tokens[position] : pending_token(sequence.slot));
    step.image_rows.push_back(device_image_row(sequence, position));
  }
  step.pages.insert(step.pages.end(), sequence.pages.begin(), sequence.pages.begin() + pages_for(end));
  sequence.computed = end;
  sequence.next_output = std::max(sequence.next_output, end);
  sequence.pending += draws ? 1 : 0;
  sequence.awaits_mask = draws && sequence.has_slow_masks;
}

// The longest run of indexed pages within the sequence's first `tokens` tokens.
std::vector<PrefixIndex::Entry> Scheduler::cached_pages(const Sequence& sequence, int tokens) const {
  std::vector<PrefixIndex::Entry> hits;
  for (int page = 0; limits_.prefix_caching && page < tokens / kPageTokens; ++page) {
    const auto hit = pool_.find(sequence.key_of_page(page, hits.empty() ? kEmptyPrefix : hits.back().prefix));
    if (!hit) break;
    hits.push_back(*hit);
  }
  return hits;
}

void Scheduler::publish(Sequence& sequence) {
  if (!limits_.prefix_caching) return;
  const int full_pages = std::min(sequence.computed, static_cast<int>(sequence.tokens.size())) / kPageTokens;
  for (int& page = sequence.indexed_pages; page < full_pages; ++page) {
    sequence.prefix = pool_.publish(sequence.pages[page], sequence.key_of_page(page, sequence.prefix));
  }
}

void Scheduler::release(Sequence& sequence) {
  // Last first: a page is of no use once the one before it is evicted.
  for (; !sequence.pages.empty(); sequence.pages.pop_back()) pool_.release(sequence.pages.back());
  free_slots_.push_back(std::exchange(sequence.slot, -1));
  update(*sequence.owner, [&] { --sequence.owner->running; });
  sequence.computed = 0;
  sequence.indexed_pages = 0;
  sequence.prefix = kEmptyPrefix;
}

}  // namespace tailrace
