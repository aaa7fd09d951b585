// The host tier under a whole engine, on devices whose ops and transfers run at different paces.
#include <gtest/gtest.h>

#include <random>

#include "engine/engine_rig.h"

namespace tailrace {
namespace {

class HostCacheTest : public EngineRig {
 protected:
  HostCacheTest() : EngineRig(write_tiny_model) {}

  /// Six conversations take turns in a cache that holds two, and some turns are cancelled or have twins.
  void converse(void (*write_model)(const test_files::TemporaryFolder&), unsigned seed) {
    const test_files::TemporaryFolder own_folder;
    write_model(own_folder);
    model = open_model(own_folder.path(), {});
    options.host_cache_gb = 0.01;
    options.fixed_drafts = true;
    options.num_speculative_tokens = 3;
    const auto engine = open(3, 150, 12);
    std::mt19937 random(seed);
    const auto below = [&](int bound) { return static_cast<int>(random() % bound); };
    std::vector<std::vector<std::int32_t>> texts(6, request_of(70, 0, seed).prompt);
    for (int round = 0; round < 5 && !HasFailure(); ++round) {
      probe.failing_transfers = round < 3 ? 0 : 3;
      // These take every recurrent state.
      for (int other = 0; round == 2 && other < 40; ++other) run(*engine, {request_of(81, 1, random())});
      std::vector<Request> turns;
      for (const std::vector<std::int32_t>& text : texts) {
        Request& turn = turns.emplace_back(request_of(1 + below(70), 1 + below(60), random()));
        turn.prompt.insert(turn.prompt.begin(), text.begin(), text.end());
        turn.logprobs = 0;
        turn.repetition_penalty = 1.1;
      }
      turns.push_back(Request(turns[below(6)]));
      const std::vector<Update> expected = run_alone_in_step(turns);
      const std::vector<RequestId> ids = engine->submit(turns);
      const RequestId cancelled = ids[below(7)];
      const std::vector<Update> found = await(*engine, ids, [&](const Update&) {
        if (below(8) == 0) engine->cancel(cancelled);
      });
      for (std::size_t index = 0; index < ids.size(); ++index) {
        if (ids[index] != cancelled) expect_same(found[index], expected[index]);
        if (index >= texts.size()) continue;
        texts[index] = turns[index].prompt;
        texts[index].insert(texts[index].end(), expected[index].token_ids.begin(), expected[index].token_ids.end());
      }
    }
    // This needs the whole cache, so it would stall if a load had kept a page.
    probe.failing_transfers = 0;
    run(*engine, {request_of(12 * kPageTokens - 1, 1, seed + 1)});
    const EngineStats stats = engine->stats();
    EXPECT_EQ(stats.fault, "");
    EXPECT_EQ(stats.pages_in_use, 0);
    EXPECT_GT(stats.host_hit_tokens, 500);
    EXPECT_GT(stats.device_hit_tokens, 0);
    EXPECT_GT(stats.failed_transfers, 0);
    EXPECT_GT(stats.draft_tokens, 0);
  }
};

INSTANTIATE_TEST_SUITE_P(Paces, HostCacheTest, testing::Values(Pace::latest, Pace::earliest));

TEST_P(HostCacheTest, RandomConversationsGiveTheTokensOfAnEmptyCache) { converse(write_tiny_model, 1); }

TEST_P(HostCacheTest, SoTheyDoWithWindows) { converse(write_tiny_windowed_model, 2); }

TEST_P(HostCacheTest, SoTheyDoWithRecurrentStates) { converse(write_tiny_hybrid_model, 3); }

}  // namespace
}  // namespace tailrace
