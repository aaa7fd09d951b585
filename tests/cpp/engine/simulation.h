#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <deque>
#include <map>
#include <numeric>
#include <random>
#include <set>
#include <utility>

#include "device/batch.h"
#include "device/sampling.h"
#include "engine/scheduler/scheduler.h"

namespace tailrace {

inline std::vector<std::int32_t> counting(int length, int first = 0) {
  std::vector<std::int32_t> tokens(length);
  std::iota(tokens.begin(), tokens.end(), first);
  return tokens;
}

inline SequenceSpec spec_of(std::vector<std::int32_t> prompt, int max_new_tokens, std::uint64_t caller = 0) {
  return {.tokens = std::move(prompt), .max_new_tokens = max_new_tokens, .page_contexts = {}, .caller = caller};
}

/// Runs plans on a model of integers: a cache entry is a digest of all up to it, and a token is drawn from that digest.
/// So a page or slot that is stale, shared wrongly or used twice shows as a wrong entry. Transfers are made and
/// reported at random times, as late as the plans allow.
class Simulation {
 public:
  struct Request {
    SequenceSpec spec;
    /// The prompt and all that it should draw, and the digest after each.
    std::vector<std::int32_t> text;
    std::vector<std::uint64_t> digests;
    int cached = -1;
    int outputs = 0;
    int drawn = 0;
    bool ended = false;
  };

  Simulation(const SchedulerLimits& limits, bool runs_ahead, PromptCost prompt_cost = nullptr)
      : scheduler(
            limits, [this](std::span<DraftOffer> offers) { return draft_at_random(offers); }, std::move(prompt_cost)),
        limits_(limits),
        runs_ahead_(runs_ahead),
        history_(limits.history_pages()),
        cache_(limits.pool_pages()),
        slots_(limits.sequences),
        states_(limits.states) {}

  Simulation(const Simulation&) = delete;
  Simulation& operator=(const Simulation&) = delete;

  RequestId add(const SequenceSpec& added) {
    Request request{added, added.tokens, {}};
    for (int position = 0; position < std::ssize(added.tokens) + added.max_new_tokens; ++position) {
      if (position == std::ssize(request.text)) request.text.push_back(draw(request.digests.back()));
      request.digests.push_back(digest(added, position, position > 0 ? request.digests.back() : 0, request.text));
    }
    requests.push_back(std::move(request));
    scheduler.add(std::ssize(requests) - 1, added);
    return std::ssize(requests) - 1;
  }

  void end(RequestId id, bool discard = false) {
    if (std::exchange(requests[id].ended, true)) return;
    discard ? scheduler.discard(id) : scheduler.remove(id);
  }

  /// Returns whether there was anything to do.
  bool step() {
    end_transfers();
    scheduler.plan(plan);
    start_transfers();
    const std::vector<Executed> earlier = std::exchange(in_flight_, {});
    execute();
    collect(earlier);
    if (!runs_ahead_) collect(std::exchange(in_flight_, {}));
    return !plan.chunks.empty() || !earlier.empty() || !transfers_.empty();
  }

  void finish() {
    for (int steps = 0; step() && !testing::Test::HasFailure(); ++steps) ASSERT_LT(steps, 1000000);
    for (const Request& request : requests) EXPECT_TRUE(request.ended);
    EXPECT_EQ(scheduler.tier().pages_held(), 0);
    EXPECT_EQ(scheduler.waiting(), 0);
    EXPECT_LE(scheduler.pool().idle(), limits_.max_idle_pages * limits_.tables());
  }

  Scheduler scheduler;
  std::vector<Request> requests;
  StepPlan plan;
  std::int64_t rows_computed = 0;
  std::int64_t drafts_kept = 0;
  /// If not 0, about one transfer in so many fails.
  int failing_transfers = 0;

 private:
  struct Page {
    std::array<std::uint64_t, kPageTokens> digests{};
    /// The one through which it was last written.
    int column = -1;
    /// In the step of this number.
    int step = -1;
    int users = 0;
    bool written = false;
  };

  struct Executed {
    Chunk planned;
    /// With its true start, and only the drafts that were kept.
    Chunk kept;
  };

  struct PendingTransfer {
    std::vector<PageCopy> copies;
    bool is_load = false;
    bool fails = false;
    bool is_made = false;
  };

  void start_transfers() {
    const auto start = [this](const std::vector<PageCopy>& copies, bool is_load) {
      transfers_.push_back({copies, is_load, failing_transfers > 0 && below(failing_transfers) == 0});
      if (below(4) == 0) make_transfer(transfers_.size() - 1);
    };
    if (!plan.transfers.store.empty()) start(plan.transfers.store, false);
    for (const std::vector<PageCopy>& load : plan.transfers.loads) start(load, true);
    if (plan.transfers.awaited > 0) make_transfer(plan.transfers.awaited - transfers_ended_ - 1);
  }

  void end_transfers() {
    for (; !transfers_.empty() && below(2) == 0; transfers_.pop_front(), ++transfers_ended_) {
      make_transfer(0);
      scheduler.end_transfer(!transfers_.front().fails);
    }
  }

  /// With the stores before it.
  void make_transfer(std::size_t last) {
    for (std::size_t index = 0; index <= last; ++index) {
      PendingTransfer& transfer = transfers_.at(index);
      if ((transfer.is_load && index < last) || std::exchange(transfer.is_made, true)) continue;
      for (const PageCopy& copy : transfer.copies) copy_page(copy, transfer);
    }
  }

  void copy_page(const PageCopy& copy, const PendingTransfer& transfer) {
    ASSERT_LT(copy.host_page, limits_.host_count(copy.pool));
    const auto move = [&]<typename Value>(Value& device, Value& host) {
      (transfer.is_load ? device : host) = transfer.fails ? Value{} : transfer.is_load ? host : device;
    };
    Page& host = host_pages_[{copy.pool, copy.host_page}];
    if (copy.pool == PoolKind::states) {
      move(states_.at(copy.page), host.digests[0]);
    } else {
      move((copy.pool == PoolKind::history ? history_ : cache_).at(copy.page), host);
    }
  }

  bool draft_at_random(std::span<DraftOffer> offers) {
    for (DraftOffer& offer : offers) offer.drafts = random_() % 2 == 0 ? offer.most : below(offer.most + 1);
    return below(2) == 0;
  }

  int below(int bound) { return static_cast<int>(random_() % bound); }

  static std::int32_t draw(std::uint64_t digest) { return static_cast<std::int32_t>(digest % 1000); }

  static std::uint64_t digest(const SequenceSpec& of, int position, std::uint64_t before,
                              const std::vector<std::int32_t>& text) {
    const std::size_t page = position / kPageTokens;
    const std::size_t context = page < of.page_contexts.size() ? of.page_contexts[page].size() : 0;
    return mix_bits(before + text[position] + 1000003 * (context + 1));
  }

  /// Writes and reads a chunk's pages in one column. Kernels read whole pages, so the first is checked from its start.
  /// Wrong entries follow its end, up to `reach`.
  void use_pages(const Chunk& chunk, int column, int reach) {
    const int window = column == 0 ? 0 : limits_.table_windows[column - 1];
    const int first_seen = window == 0 ? 0 : std::max(chunk.start + 1 - window, 0);
    const std::uint64_t* digests = requests[chunk.request].digests.data();
    for (int block = first_seen / kPageTokens; block * kPageTokens < reach; ++block) {
      const int first = block * kPageTokens;
      const int end = std::clamp(chunk.end(), first, first + kPageTokens);
      const int wrong_end = std::min(reach, first + kPageTokens);
      const int first_new = std::clamp(chunk.start, first, end);
      const int entry = (chunk.first_block + block) * (limits_.tables() + 1) + column;
      Page& page = (column == 0 ? history_ : cache_).at(plan.pages.at(entry));
      if (std::exchange(page.step, steps_) != steps_) {
        page.users = 0;
        page.written = false;
      }
      page.written = page.written || first_new < wrong_end;
      if (++page.users > 1 && page.written) FAIL() << "a page is written while another reads it";
      if (first_new < end) std::copy(digests + first_new, digests + end, page.digests.data() + (first_new - first));
      std::fill(page.digests.data() + (end - first), page.digests.data() + (wrong_end - first), 0);
      if (first_new == first) page.column = column;
      if (end == first) continue;
      if (page.column != column || !std::equal(digests + first, digests + end, page.digests.data())) {
        FAIL() << "request " << chunk.request << ", block " << block << ", column " << column;
      }
    }
  }

  /// A recurrent state is the digest of its tokens.
  void use_states(const Chunk& chunk, std::map<int, int>& users, std::set<int>& written) {
    const std::vector<std::uint64_t>& digests = requests[chunk.request].digests;
    const StateUse& use = chunk.states;
    if (chunk.start > 0 && states_.at(use.source) != digests[chunk.start - 1]) FAIL() << "wrong state";
    if (use.source != use.state) ++users[use.source];
    const auto write = [&](int state, int tokens) {
      states_.at(state) = digests[tokens - 1];
      written.insert(state);
      ++users[state];
    };
    write(use.state, chunk.end());
    for (const Snapshot& snapshot : use.snapshots) {
      if (snapshot.tokens == 0) continue;
      ASSERT_TRUE(snapshot.tokens > chunk.start && snapshot.tokens <= chunk.end() && chunk.drafts == 0);
      write(snapshot.state, snapshot.tokens);
    }
  }

  void execute() {
    std::map<int, int> state_users;
    std::set<int> written_states;
    ++steps_;
    std::set<std::int32_t> slots;
    std::size_t row = 0;
    int prompt_rows = 0;
    for (const Chunk& planned : plan.chunks) {
      const bool decodes = planned.rows == 1 + planned.drafts;
      ASSERT_TRUE(!decodes || prompt_rows == 0) << "decoding chunks must lead";
      ASSERT_TRUE(planned.drafts == 0 || (planned.resumes && plan.only_decodes()));
      prompt_rows += decodes ? 0 : planned.rows;
      const Request& request = requests[planned.request];
      Chunk chunk = planned;
      if (chunk.resumes) {
        ASSERT_EQ(slots_.at(chunk.slot).first, chunk.request);
        chunk.start = slots_.at(chunk.slot).second;
        ASSERT_TRUE(chunk.start <= planned.start && planned.start - chunk.start <= limits_.max_drafts);
      }
      for (int position = chunk.start; position < chunk.end(); ++position, ++row) {
        if (!chunk.resumes && plan.tokens.at(row) != request.text[position]) FAIL() << "wrong token";
      }
      const int first_late = static_cast<int>(request.spec.tokens.size()) - 1 + request.spec.early_draws;
      if (chunk.resumes && (chunk.start < first_late) != (planned.end() <= first_late)) FAIL() << "unsure if early";
      const int reach = chunk.end();
      const int rejected = below(2) * below(chunk.drafts + 1);
      for (std::int32_t* count : {&chunk.rows, &chunk.outputs, &chunk.drafts}) *count -= rejected;
      drafts_kept += chunk.drafts;
      for (int column = 0; column <= limits_.tables(); ++column) {
        use_pages(chunk, column, reach + (column == 0 && chunk.has_draft_pages ? kDrafterRows : 0));
      }
      if (limits_.states > 0) use_states(chunk, state_users, written_states);
      in_flight_.push_back({planned, chunk});
      if (!chunk.draws()) continue;
      ASSERT_TRUE(slots.insert(chunk.slot).second);
      slots_.at(chunk.slot) = {chunk.request, chunk.end()};
    }
    for (const int state : written_states) ASSERT_EQ(state_users[state], 1) << "a state is written and shared";
    ASSERT_EQ(row, plan.tokens.size());
    ASSERT_LE(prompt_rows, limits_.prompt_rows);
    ASSERT_LE(std::ssize(plan.chunks), limits_.sequences);
    rows_computed += std::ssize(plan.tokens);
  }

  void collect(const std::vector<Executed>& chunks) {
    for (const auto& [planned, chunk] : chunks) {
      Request& request = requests[chunk.request];
      if (request.ended) continue;
      const int prompt = static_cast<int>(request.spec.tokens.size());
      if (request.cached < 0) request.cached = chunk.start;
      if (chunk.outputs > 0) {
        const int first = request.spec.prompt_outputs ? 0 : prompt - 1;
        ASSERT_EQ(chunk.end() - chunk.outputs, first + request.outputs) << "an output was skipped or repeated";
        request.outputs += chunk.outputs;
      }
      if (chunk.draws()) {
        const int first = prompt + std::exchange(request.drawn, request.drawn + chunk.draw_count());
        ASSERT_EQ(chunk.end() + 1, prompt + request.drawn);
        ASSERT_LE(request.drawn, request.spec.max_new_tokens);
        scheduler.append(planned, std::span(request.text).subspan(first, chunk.draw_count()));
      }
      if (chunk.end() >= prompt && request.drawn == request.spec.max_new_tokens) end(chunk.request);
    }
  }

  SchedulerLimits limits_;
  bool runs_ahead_;
  std::vector<Page> history_;
  std::vector<Page> cache_;
  /// The request, and the place of its newest token.
  std::vector<std::pair<RequestId, int>> slots_;
  std::vector<std::uint64_t> states_;
  std::map<std::pair<PoolKind, int>, Page> host_pages_;
  std::deque<PendingTransfer> transfers_;
  std::int64_t transfers_ended_ = 0;
  std::vector<Executed> in_flight_;
  std::mt19937 random_;
  int steps_ = 0;
};

}  // namespace tailrace
