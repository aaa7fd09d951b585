#include "engine/scheduler/scheduler.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <map>
#include <numeric>
#include <random>
#include <set>
#include <utility>

#include "device/batch.h"
#include "device/sampling.h"

namespace tailrace {
namespace {

std::vector<std::int32_t> counting(int length, int first = 0) {
  std::vector<std::int32_t> tokens(length);
  std::iota(tokens.begin(), tokens.end(), first);
  return tokens;
}

SequenceSpec spec_of(std::vector<std::int32_t> prompt, int max_new_tokens, std::uint64_t caller = 0) {
  return {.tokens = std::move(prompt), .max_new_tokens = max_new_tokens, .page_contexts = {}, .caller = caller};
}

/// Runs plans on a model of integers: a cache entry is a digest of all up to it, and a token is drawn from that digest.
/// So a page or slot that is stale, shared wrongly or used twice shows as a wrong entry.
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

  Simulation(const SchedulerLimits& limits, bool runs_ahead)
      : scheduler(limits, [this](std::span<DraftOffer> offers) { return draft_at_random(offers); }),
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
    scheduler.plan(plan);
    const std::vector<Executed> earlier = std::exchange(in_flight_, {});
    execute();
    collect(earlier);
    if (!runs_ahead_) collect(std::exchange(in_flight_, {}));
    return !plan.chunks.empty() || !earlier.empty();
  }

  void finish() {
    for (int steps = 0; step() && !testing::Test::HasFailure(); ++steps) ASSERT_LT(steps, 1000000);
    for (const Request& request : requests) EXPECT_TRUE(request.ended);
    EXPECT_EQ(scheduler.pool().in_use(), 0);
    EXPECT_LE(scheduler.pool().idle(), limits_.max_idle_pages * limits_.tables());
  }

  Scheduler scheduler;
  std::vector<Request> requests;
  StepPlan plan;
  std::int64_t rows_computed = 0;
  std::int64_t drafts_kept = 0;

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
  std::vector<Executed> in_flight_;
  std::mt19937 random_;
  int steps_ = 0;
};

class SchedulerTest : public testing::TestWithParam<bool> {
 protected:
  static Simulation simulation(int sequences, int prompt_rows, int pages, bool prefix_caching = true) {
    return {{sequences, prompt_rows, pages, pages, prefix_caching}, GetParam()};
  }

  static SchedulerLimits windowed(const std::vector<int>& table_windows, int prompt_rows, int pages, int session_len) {
    return {4, prompt_rows, pages, pages, true, {}, table_windows, session_len};
  }

  /// Runs one request to its end and returns the tokens that the cache gave it.
  static int cached_tokens(Simulation& run, const SequenceSpec& added) {
    const RequestId id = run.add(added);
    run.finish();
    return run.requests[id].cached;
  }
};

INSTANTIATE_TEST_SUITE_P(RunsAhead, SchedulerTest, testing::Bool());

TEST_P(SchedulerTest, ComputesNoRowPastALengthLimit) {
  Simulation run = simulation(4, 100, 10);
  run.add(spec_of(counting(10), 0));
  run.add(spec_of(counting(10), 1));
  run.add(spec_of(counting(10), 5));
  run.finish();
  EXPECT_EQ(run.rows_computed, 10 + 10 + 14);
}

TEST_P(SchedulerTest, DecodesInEveryStepOfALongPrompt) {
  Simulation run = simulation(4, 50, 100);
  const RequestId decoding = run.add(spec_of(counting(5), 100));
  run.step();
  run.add(spec_of(counting(1000, 7), 1));
  for (int step = 0; step < 20; ++step) {
    run.step();
    ASSERT_EQ(run.plan.chunks.size(), 2U);
    EXPECT_EQ(run.plan.chunks[0].request, decoding);
    EXPECT_EQ(run.plan.chunks[1].rows, 50);
  }
  run.finish();
}

TEST_P(SchedulerTest, ReusesFullPagesButAlwaysComputesTheLastToken) {
  Simulation run = simulation(4, 1000, 20);
  EXPECT_EQ(cached_tokens(run, spec_of(counting(192), 1)), 0);
  EXPECT_EQ(cached_tokens(run, spec_of(counting(192), 1)), 128);
  EXPECT_EQ(cached_tokens(run, spec_of(counting(193), 1)), 192);
  std::vector<std::int32_t> changed = counting(193);
  changed[70] = 0;
  EXPECT_EQ(cached_tokens(run, spec_of(changed, 1)), 64);
  EXPECT_EQ(cached_tokens(run, {counting(193), 1, true, {}}), 0);
  EXPECT_EQ(cached_tokens(run, {counting(193), 1, false, {"salt"}}), 0);
  EXPECT_EQ(cached_tokens(run, {counting(193), 1, false, {"", "", "image"}}), 128);
}

TEST_P(SchedulerTest, ReusesNothingWhenCachingIsOff) {
  Simulation run = simulation(4, 1000, 20, false);
  for (int round = 0; round < 2; ++round) EXPECT_EQ(cached_tokens(run, spec_of(counting(200), 1)), 0);
  EXPECT_EQ(run.scheduler.pool().idle(), 0);
}

TEST_P(SchedulerTest, ReusesGeneratedPagesInTheNextTurn) {
  Simulation run = simulation(4, 1000, 20);
  cached_tokens(run, spec_of(counting(10), 119));
  EXPECT_EQ(cached_tokens(run, spec_of(run.requests[0].text, 1)), 128);
}

TEST_P(SchedulerTest, EvictsAPrefixFromItsEnd) {
  Simulation run = simulation(4, 1000, 5);
  cached_tokens(run, spec_of(counting(257), 1));
  cached_tokens(run, spec_of(counting(150, 1), 1));
  EXPECT_EQ(cached_tokens(run, spec_of(counting(257), 1)), 128);
}

TEST_P(SchedulerTest, ForgetsADiscardedRequestsPagesWhereverTheyAre) {
  for (const int max_new_tokens : {1, 5}) {
    Scheduler scheduler({4, 1000, 20, 20, true});
    StepPlan plan;
    scheduler.add(0, spec_of(counting(200), max_new_tokens));
    for (int plans = 0; plans < (GetParam() ? 2 : 1); ++plans) scheduler.plan(plan);
    scheduler.discard(0);
    EXPECT_EQ(scheduler.pool().idle(), 0);
    EXPECT_EQ(scheduler.pool().in_use(), 0);
  }
}

TEST_P(SchedulerTest, DoesNotThrashInATightPool) {
  Simulation run = simulation(64, 512, 24, false);
  for (int request = 0; request < 60; ++request) run.add(spec_of(counting(60, request), 400));
  run.finish();
  EXPECT_GT(run.scheduler.preemptions(), 0);
  EXPECT_LT(run.scheduler.preemptions(), 2 * 60);
  EXPECT_LT(run.rows_computed, 2 * 60 * 460);
}

TEST_P(SchedulerTest, StartsARequestThatNeedsTheWholePoolInItsTurn) {
  Simulation run = simulation(8, 100, 8);
  for (int request = 0; request < 4; ++request) run.add(spec_of(counting(30, request), 60));
  const RequestId large = run.add(spec_of(counting(500), 12));
  const RequestId later = run.add(spec_of(counting(5), 1));
  while (run.requests[large].cached < 0) ASSERT_TRUE(run.step());
  EXPECT_FALSE(run.requests[later].ended);
  run.finish();
}

TEST_P(SchedulerTest, StartsAChatAtOnceWhetherAListHoldsEverySlotOrEveryPage) {
  for (const auto& [slots, pages] : {std::pair(8, 1000), std::pair(64, 24)}) {
    Simulation run = simulation(slots, 512, pages);
    for (int request = 0; request < 100; ++request) run.add(spec_of(counting(60, request), 200, 1));
    for (std::uint64_t chat = 2; chat < 12; ++chat) {
      for (int step = 0; step < 25; ++step) run.step();
      const RequestId id = run.add(spec_of(counting(200, 500 + static_cast<int>(chat)), 10, chat));
      int steps = 0;
      for (; !run.requests[id].ended; ++steps) run.step();
      EXPECT_LE(steps, 12) << slots << " slots, chat " << chat;
    }
    while (run.step()) {
      // The list's own requests still start in order.
      const auto has_begun = [](const Simulation::Request& request) { return request.cached >= 0; };
      ASSERT_TRUE(std::is_partitioned(run.requests.begin(), run.requests.begin() + 100, has_begun));
    }
    run.finish();
    EXPECT_LT(run.rows_computed, 1.3 * (100 * 260 + 10 * 210));
  }
}

TEST_P(SchedulerTest, SharesTheSlotsBetweenTwoListsWithFewPreemptions) {
  Simulation run = simulation(12, 512, 1000);
  for (const std::uint64_t caller : {1, 2}) {
    for (int request = 0; request < 60; ++request) run.add(spec_of(counting(10, request), 30 + request % 7, caller));
    for (int step = 0; step < 5; ++step) run.step();
  }
  for (int step = 0; step < 100; ++step) run.step();
  EXPECT_EQ(std::ranges::count_if(run.plan.chunks, [](const Chunk& chunk) { return chunk.request < 60; }), 6);
  run.finish();
  EXPECT_LE(run.scheduler.preemptions(), 4);
}

TEST_P(SchedulerTest, NeitherAListNorALargeRequestStarvesAmongEndlessChats) {
  Simulation run = simulation(4, 100, 8);
  for (int request = 0; request < 6; ++request) run.add(spec_of(counting(30, request), 20, 1));
  run.add(spec_of(counting(500), 12, 2));
  const auto has_ended = [](const Simulation::Request& request) { return request.ended; };
  for (std::uint64_t chat = 3; !std::all_of(run.requests.begin(), run.requests.begin() + 7, has_ended); ++chat) {
    ASSERT_LT(chat, 1000);
    if (run.scheduler.waiting() < 12) run.add(spec_of(counting(5), 9, chat));
    run.step();
  }
  run.finish();
}

struct Totals {
  std::int64_t preemptions = 0;
  std::int64_t cached = 0;
  /// Requests of more tokens than the pool has.
  int outsized = 0;
  std::int64_t drafts_kept = 0;
};

/// Prompts share prefixes, pages run out, and some requests are cancelled.
Totals run_random_workloads(const std::vector<int>& table_windows, unsigned seeds, bool runs_ahead,
                            bool has_states = false) {
  Totals totals;
  for (unsigned seed = 0; seed < seeds && !testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto below = [&](std::int64_t bound) { return static_cast<int>(random() % bound); };
    const int pages = 1 + below(12);
    SchedulerLimits limits{1 + below(8), 1 + below(seed % 2 == 0 ? 8 : 300), pages, std::min(pages, below(24)),
                           seed % 4 != 0};
    limits.table_windows = table_windows;
    limits.session_len = limits.longest_sequence(pages, 14 * kPageTokens);
    limits.max_drafts = seed % 3 == 0 ? 0 : seed % 3 == 1 ? kMaxDrafts : 3;
    limits.reads_next_token = seed % 7 == 1;
    limits.max_idle_states = limits.states = has_states ? 1 + below(12) : 0;
    Simulation run(limits, runs_ahead);
    for (int round = 0; round < 30; ++round) {
      const int total = 1 + below(limits.session_len);
      const int length = 1 + below(below(2) == 0 ? total : std::min(total, 70));
      std::vector<std::int32_t> prompt;
      if (round > 0 && below(4) != 0) prompt = run.requests[round - 1 - below(std::min(round, 2))].text;
      prompt.resize(length, below(3));
      run.add({.tokens = prompt,
               .max_new_tokens = total - length,
               .prompt_outputs = below(6) == 0,
               .page_contexts = {std::string(below(5) / 4, 's')},
               .caller = static_cast<std::uint64_t>(below(1 + seed % 5)),
               .early_draws = below(2) * below(total - length + 1)});
      totals.outsized += total > pages * kPageTokens ? 1 : 0;
      for (int steps = below(60); steps > 0 && !testing::Test::HasFailure(); --steps) run.step();
      if (below(3) == 0) run.end(round - below(std::min(round + 1, 8)), below(4) == 0);
    }
    run.finish();
    totals.drafts_kept += run.drafts_kept;
    totals.preemptions += run.scheduler.preemptions();
    for (const Simulation::Request& request : run.requests) totals.cached += std::max(request.cached, 0);
  }
  return totals;
}

TEST_P(SchedulerTest, EndsEveryRequestOfARandomWorkloadWithTheRightTokens) {
  const Totals totals = run_random_workloads({0}, 150, GetParam());
  EXPECT_GT(totals.preemptions, 100);
  EXPECT_GT(totals.cached, 10000);
  EXPECT_GT(totals.drafts_kept, 10000);
}

TEST_P(SchedulerTest, GivesEveryRequestOfARandomWorkloadItsOwnRecurrentState) {
  const Totals totals = run_random_workloads({0}, 100, GetParam(), true);
  EXPECT_GT(totals.preemptions, 50);
  EXPECT_GT(totals.cached, 5000);
}

TEST_P(SchedulerTest, ResumesARecurrentStateNearAPromptsEndAndWhereTwoPromptsParted) {
  SchedulerLimits limits{4, 100000, 1000, 1000, true};
  limits.max_idle_states = limits.states = 16;
  Simulation run(limits, GetParam());
  const auto sharing = [](int shared, int length, int own) {
    std::vector<std::int32_t> tokens = counting(shared);
    tokens.resize(length, own);
    return spec_of(tokens, 70);
  };
  EXPECT_EQ(cached_tokens(run, sharing(645, 645, 0)), 0);
  EXPECT_EQ(cached_tokens(run, sharing(635, 900, 1)), 576);
  EXPECT_EQ(cached_tokens(run, sharing(300, 500, 2)), 0);
  EXPECT_EQ(cached_tokens(run, sharing(310, 500, 3)), 256);
  EXPECT_EQ(cached_tokens(run, sharing(10000, 10000, 0)), 576);
  EXPECT_EQ(cached_tokens(run, sharing(9000, 9500, 4)), 576) << "a chunk makes two snapshots at most";
  EXPECT_EQ(cached_tokens(run, sharing(9010, 9500, 5)), 8960);
}

const std::vector<std::vector<int>>& window_tables() {
  static const std::vector<std::vector<int>> tables{{100}, {1}, {0, 100}, {0, 0, 64, 300}};
  return tables;
}

TEST_P(SchedulerTest, KeepsEveryWindowsPagesThroughARandomWorkload) {
  for (const std::vector<int>& windows : window_tables()) {
    SCOPED_TRACE(testing::PrintToString(windows));
    const Totals totals = run_random_workloads(windows, 24, GetParam());
    EXPECT_GT(totals.preemptions, 0);
    EXPECT_GT(totals.cached, 1000);
    EXPECT_GT(totals.outsized, 0);
    EXPECT_GT(totals.drafts_kept, 1000);
  }
}

TEST_P(SchedulerTest, HoldsNoMoreOfALongSequenceThanItsWindowsNeed) {
  constexpr int kLength = 2000;
  for (const std::vector<int>& windows : window_tables()) {
    for (const int prompt_rows : {1, 65, 300}) {
      SCOPED_TRACE(testing::PrintToString(std::pair(windows, prompt_rows)));
      const int needed = windowed(windows, prompt_rows, 0, kLength).pages_for(kLength);
      EXPECT_LT(needed, kLength / kPageTokens);
      for (const int pages : {needed, 100}) {
        Simulation run(windowed(windows, prompt_rows, pages, kLength), GetParam());
        run.add(spec_of(counting(kLength - 200), 200));
        while (run.step()) ASSERT_LE(run.scheduler.pool().in_use(), needed * std::ssize(windows));
        run.finish();
        EXPECT_EQ(run.rows_computed, kLength - 1);
      }
    }
  }
}

TEST_P(SchedulerTest, NeverPreemptsALoneSequenceForItsDrafts) {
  for (const std::vector<int>& windows : window_tables()) {
    SchedulerLimits limits = windowed(windows, 1, 0, 2000);
    limits.pages = limits.max_idle_pages = limits.pages_for(limits.session_len);
    limits.max_drafts = kMaxDrafts;
    Simulation run(limits, GetParam());
    run.add(spec_of(counting(10), 1990));
    run.finish();
    EXPECT_EQ(run.scheduler.preemptions(), 0);
    EXPECT_GT(run.drafts_kept, 1000);
  }
}

TEST_P(SchedulerTest, ReusesPagesThatHaveLeftTheWindow) {
  for (const std::vector<int>& windows : window_tables()) {
    Simulation run(windowed(windows, 128, 40, 1024), GetParam());
    EXPECT_EQ(cached_tokens(run, spec_of(counting(1000), 1)), 0);
    EXPECT_EQ(cached_tokens(run, spec_of(counting(300), 1)), 256);
    EXPECT_EQ(cached_tokens(run, spec_of(counting(1000), 1)), 960);
  }
}

TEST_P(SchedulerTest, ResumesOnlyWhereAWholeWindowSurvives) {
  Simulation run(windowed({0, 100}, 128, 16, 1024), GetParam());
  cached_tokens(run, spec_of(counting(640), 1));
  // This takes 16 pages where 12 are free, and so evicts the first four that left the window.
  cached_tokens(run, spec_of(counting(512, 1), 1));
  EXPECT_EQ(cached_tokens(run, spec_of(counting(641), 1)), 640);
  EXPECT_EQ(cached_tokens(run, spec_of(counting(257), 1)), 0);
  EXPECT_EQ(cached_tokens(run, spec_of(counting(257), 1)), 256);
}

}  // namespace
}  // namespace tailrace
