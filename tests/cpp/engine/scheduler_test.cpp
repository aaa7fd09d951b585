#include "engine/scheduler/scheduler.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <utility>

#include "engine/simulation.h"

namespace tailrace {
namespace {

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
  EXPECT_GT(totals.cached, 4000);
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
  EXPECT_EQ(cached_tokens(run, sharing(9000, 9500, 4)), 640) << "a chunk makes two snapshots at most";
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
