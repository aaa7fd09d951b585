// The scheduler under prompts that share prefixes: followers, the host tier, overtaking and paced steps.
#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "engine/simulation.h"

namespace tailrace {
namespace {

/// `shared` tokens that all have, and then its own.
SequenceSpec branch(int shared, int length, int own, int max_new_tokens = 3, std::uint64_t caller = 0) {
  std::vector<std::int32_t> tokens = counting(shared);
  tokens.resize(length, -own);
  return spec_of(tokens, max_new_tokens, caller);
}

class ConversationsTest : public testing::TestWithParam<bool> {
 protected:
  static SchedulerLimits limits_of(int prompt_rows, int pages, int states = 0, int host_pages = 0) {
    SchedulerLimits limits{32, prompt_rows, pages, pages, true};
    limits.max_idle_states = limits.states = states;
    limits.host_pages = host_pages;
    limits.host_states = states > 0 ? host_pages : 0;
    return limits;
  }

  static int run_alone(Simulation& run, const SequenceSpec& spec) {
    const RequestId id = run.add(spec);
    run.finish();
    return run.requests[id].cached;
  }
};

INSTANTIATE_TEST_SUITE_P(RunsAhead, ConversationsTest, testing::Bool());

TEST_P(ConversationsTest, ComputesNestedPrefixesOnceForRequestsThatArriveTogether) {
  for (const int states : {0, 40}) {
    for (const int prompt_rows : {300, 100000}) {
      SCOPED_TRACE(testing::PrintToString(std::pair(states, prompt_rows)));
      Simulation run(limits_of(prompt_rows, 1000, states), GetParam());
      const std::vector<int> shared{3000, 640, 1300, 640, 1930, 1300};
      for (int own = 0; own < std::ssize(shared); ++own) run.add(branch(shared[own], 3000, own + 1));
      run.finish();
      for (std::size_t id = 1; id < shared.size(); ++id) EXPECT_EQ(run.requests[id].cached, shared[id] / 64 * 64);
    }
  }
}

TEST_P(ConversationsTest, FollowersHoldUpNobodyAndOutliveTheirLeader) {
  Simulation run(limits_of(1000, 1000), GetParam());
  const RequestId leader = run.add(branch(2560, 2600, 1));
  for (int own = 2; own < 6; ++own) run.add(branch(2560, 2600, own));
  SequenceSpec salted = branch(2560, 2600, 1);
  salted.page_contexts = {"salt"};
  const RequestId other = run.add(salted);
  run.step();
  EXPECT_EQ(run.scheduler.waiting(), 5);
  run.end(leader);
  run.end(2);
  for (int step = 0; step < 2; ++step) run.step();
  ASSERT_EQ(run.plan.chunks.size(), 2U);
  EXPECT_EQ(run.plan.chunks[1].request, other);
  run.finish();
  EXPECT_EQ(run.requests[1].cached, 960);
  EXPECT_EQ(run.requests[3].cached, 2560);
  EXPECT_EQ(run.requests[other].cached, 0);
}

TEST_P(ConversationsTest, PromptsThatEachExtendTheLastDoNotTakeAStepEach) {
  Simulation run(limits_of(100000, 100000), GetParam());
  for (int blocks = 1; blocks <= 100; ++blocks) run.add(spec_of(counting(blocks * 64 + 1), 1));
  int steps = 0;
  while (run.step()) ++steps;
  EXPECT_LT(steps, 20);
}

TEST_P(ConversationsTest, AnEvictedPrefixIsLoadedOnceWhileOthersDecode) {
  for (const int states : {0, 4}) {
    Simulation run(limits_of(1000, 24, states, 100), GetParam());
    run_alone(run, branch(1000, 1000, 0));
    for (int other = 1; other < 4; ++other) run_alone(run, spec_of(counting(1400, other), 1));
    const RequestId stream = run.add(spec_of(counting(5, 9), 50));
    run.step();
    for (int own = 1; own < 3; ++own) run.add(branch(1000, 1010, own));
    while (!run.requests.back().ended) {
      run.step();
      ASSERT_EQ(run.plan.chunks.at(0).request, stream);
    }
    SequenceSpec salted = branch(1000, 1010, 1);
    salted.page_contexts = {"salt"};
    EXPECT_EQ(run_alone(run, salted), 0);
    for (const RequestId id : {stream + 1, stream + 2}) EXPECT_EQ(run.requests[id].cached, 960);
    EXPECT_EQ(run.scheduler.tier().counts().pages_loaded, 15);
    EXPECT_EQ(run.scheduler.hits().host + run.scheduler.hits().device, 2 * 960);
    EXPECT_GE(run.scheduler.hits().host, 960);
  }
}

TEST_P(ConversationsTest, APreemptedRequestReturnsFromTheHost) {
  Simulation run(limits_of(1000, 16, 0, 100), GetParam());
  for (int request = 0; request < 2; ++request) run.add(spec_of(counting(300, request), 700));
  run.finish();
  EXPECT_EQ(run.scheduler.preemptions(), 1);
  EXPECT_LT(run.rows_computed, 2 * 1000 + 64);
}

TEST_P(ConversationsTest, ADiscardedRequestLeavesNothingOnTheHost) {
  Simulation run(limits_of(1000, 16, 0, 100), GetParam());
  const RequestId id = run.add(branch(500, 500, 0, 50));
  for (int step = 0; step < 20; ++step) run.step();
  EXPECT_GT(run.scheduler.tier().counts().pages_cached, 0);
  run.end(id, true);
  EXPECT_EQ(run_alone(run, branch(500, 500, 0)), 0);
}

TEST_P(ConversationsTest, ResidentWorkOvertakesOthersABoundedNumberOfTimes) {
  SchedulerLimits limits = limits_of(1000, 100);
  limits.sequences = 1;
  Simulation run(limits, GetParam());
  run_alone(run, branch(640, 650, 1));
  const RequestId cold = run.add(spec_of(counting(650, 7), 1, 1));
  for (int own = 2; own < 52; ++own) run.add(branch(640, 650, own, 1, own));
  while (!run.requests[cold].ended) run.step();
  EXPECT_EQ(std::ranges::count(run.requests, true, &Simulation::Request::ended), 2 + 32);
  run.finish();
}

TEST_P(ConversationsTest, ALongPromptTakesShorterStepsWhileAnotherCallerDecodes) {
  const auto cost = [](int start, int rows) { return rows * (1 + (start + rows / 2.0) / 10000) / 2700; };
  for (const std::uint64_t caller : {1, 2}) {
    Simulation run(limits_of(8192, 1000), GetParam(), cost);
    run.add(spec_of(counting(5), 100, 1));
    run.step();
    const RequestId prompt = run.add(spec_of(counting(20000, 7), 1, caller));
    std::vector<int> sizes;
    for (int end = 0; end < 20000; end = run.plan.chunks[1].end()) {
      run.step();
      const Chunk& chunk = run.plan.chunks.at(1);
      ASSERT_EQ(chunk.request, prompt);
      EXPECT_TRUE(caller == 1 || cost(chunk.start, chunk.rows) <= 1);
      sizes.push_back(1 + chunk.rows);
    }
    EXPECT_EQ(sizes.front(), caller == 1 ? 8193 : 2048);
    EXPECT_EQ(sizes[sizes.size() - 2], caller == 1 ? 8193 : 512);
    run.finish();
  }
}

/// Conversations grow, fork and are cancelled, in tiers of any size. The simulation checks every entry that is read.
void converse_at_random(Simulation& run, const SchedulerLimits& limits, std::mt19937& random) {
  const auto below = [&](std::int64_t bound) { return static_cast<int>(random() % bound); };
  std::vector<SequenceSpec> conversations(2 + below(5));
  for (int turn = 0; turn < 40 && !testing::Test::HasFailure(); ++turn) {
    SequenceSpec& spec = conversations[below(std::ssize(conversations))];
    if (below(5) == 0) spec.tokens = std::vector(conversations[below(std::ssize(conversations))].tokens);
    if (below(5) == 0 || std::ssize(spec.tokens) > limits.session_len - 2) {
      spec.tokens.resize(below(std::min<int>(std::ssize(spec.tokens), limits.session_len - 2) + 1));
      spec.page_contexts = {std::string(below(5) / 4, 's')};
    }
    const auto room = [&] { return limits.session_len - static_cast<int>(spec.tokens.size()); };
    spec.tokens.resize(spec.tokens.size() + 1 + below(std::min(room() - 1, 250)), turn);
    spec.max_new_tokens = below(std::min(room(), 100) + 1);
    spec.caller = below(3);
    RequestId id = 0;
    for (int choices = 1 + below(4) / 3 * below(4); choices > 0; --choices) id = run.add(spec);
    spec.tokens = run.requests[id].text;
    for (int steps = below(2) * below(60); steps > 0; --steps) run.step();
    if (below(4) == 0) run.end(id - below(std::min<RequestId>(id + 1, 6)), below(8) == 0);
  }
  run.finish();
}

TEST_P(ConversationsTest, RandomConversationsReadOnlyRightEntriesAndGiveBackEveryPage) {
  const std::vector<std::vector<int>> tables{{0}, {0}, {100}, {0, 100}, {0, 0, 64, 300}};
  for (const bool has_states : {false, true}) {
    std::int64_t host_tokens = 0;
    std::int64_t failures = 0;
    std::int64_t preemptions = 0;
    for (unsigned seed = 0; seed < 120 && !HasFailure(); ++seed) {
      SCOPED_TRACE(testing::PrintToString(std::pair(has_states, seed)));
      std::mt19937 random(seed);
      const auto between = [&](int low, int high) { return low + static_cast<int>(random() % (high - low + 1)); };
      SchedulerLimits limits = limits_of(between(20, 400), between(3, 16), has_states ? between(1, 8) : 0);
      limits.sequences = between(1, 6);
      limits.max_idle_pages = std::min(limits.pages, between(0, 40));
      limits.host_pages = seed % 8 == 0 ? between(1, 4) : between(10, 80);
      limits.host_states = has_states ? between(1, 20) : 0;
      limits.table_windows = tables[seed % tables.size()];
      limits.session_len = limits.longest_sequence(limits.pages, 14 * kPageTokens);
      limits.max_drafts = seed % 3 == 0 ? 0 : between(1, kMaxDrafts);
      limits.reads_next_token = seed % 7 == 1;
      Simulation run(limits, GetParam());
      run.failing_transfers = seed % 2 == 0 ? 0 : between(1, 12);
      converse_at_random(run, limits, random);
      host_tokens += run.scheduler.hits().host;
      failures += run.scheduler.tier().counts().failed_transfers;
      preemptions += run.scheduler.preemptions();
    }
    EXPECT_GT(host_tokens, 50000);
    EXPECT_GT(failures, 500);
    EXPECT_GT(preemptions, 10);
  }
}

}  // namespace
}  // namespace tailrace
