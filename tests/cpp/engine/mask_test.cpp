// Requests whose every draw waits for a mask, through the loop that runs ahead.
#include <utility>

#include "engine/engine_rig.h"

namespace tailrace {
namespace {

using testing::HasSubstr;

class Masks : public EngineRig {
 protected:
  Masks() : EngineRig(write_tiny_model) {}
};

INSTANTIATE_TEST_SUITE_P(Paces, Masks, testing::Values(Pace::latest, Pace::earliest));

/// A third of the tokens, which changes with every token drawn.
TokenMask mask_after(std::int32_t previous) {
  TokenMask mask(mask_words(kTinyVocabulary));
  for (int token = (previous + 1) % 3; token < kTinyVocabulary; token += 3) mask[token / 32] |= 1U << (token % 32);
  return mask;
}

TEST_P(Masks, KeepsEachDrawToItsMaskThroughPreemption) {
  for (const unsigned period : {1U, 2U}) {
    std::vector<Request> requests;
    for (unsigned seed = 0; seed < 8; ++seed) {
      Request& request = requests.emplace_back(request_of(20 + static_cast<int>(seed), 200, seed));
      request.temperature = 1;
      request.prompt_logprobs = seed == 2;
      if (seed % period == 0) request.first_mask = mask_after(0);
    }
    const auto run_masked = [&](Engine& engine) {
      return await(engine, engine.submit(requests), [&](const Update& update) {
        if (update.finish_reason == FinishReason::none) {
          engine.supply_mask(update.request_id, mask_after(update.token_ids.back()));
        }
      });
    };
    probe.steps = 0;
    const auto engine = open(5, 16, 7);
    const std::vector<Update> found = run_masked(*engine);
    probe.steps = 0;
    const std::vector<Update> expected = run_masked(*open(1, 100, 7));
    EXPECT_GT(engine->stats().preemptions, 0);
    for (std::size_t index = 0; index < found.size(); ++index) {
      expect_same(found[index], expected[index]);
      int previous = 0;
      int strays = 0;
      for (const std::int32_t token : found[index].token_ids) {
        strays += token % 3 == (std::exchange(previous, token) + 1) % 3 ? 0 : 1;
      }
      EXPECT_EQ(strays == 0, index % period == 0) << "request " << index;
    }
  }
}

TEST_P(Masks, OthersGoOnWhileAMaskIsWithheldAndCancellingReleasesItsRequest) {
  const auto engine = open(4, 50, 20);
  Request masked = request_of(10, 50);
  masked.first_mask = mask_after(0);
  const RequestId id = engine->submit({masked}).front();
  EXPECT_EQ(engine->wait_for(id).token_ids.size(), 1);

  const Request neighbour = request_of(70, 40, 1);
  expect_same(engine->wait_for(engine->submit({neighbour}).front()), run_alone_in_step({neighbour}).front());
  EXPECT_THROW(engine->supply_mask(id, TokenMask(3)), InvalidArgumentError);
  engine->supply_mask(id, mask_after(1));
  EXPECT_THAT(engine->wait_for(id).token_ids,
              testing::ElementsAre(testing::Truly([](int token) { return token % 3 == 2; })));

  engine->cancel(id);
  const Update last = engine->wait_for(id);
  EXPECT_EQ(last.finish_reason, FinishReason::abort);
  EXPECT_TRUE(last.token_ids.empty());
  EXPECT_EQ(engine->stats().pages_in_use, 0);

  masked.first_mask.assign(masked.first_mask.size(), 0);
  EXPECT_THAT(run(*engine, {masked}).front().error_message, HasSubstr("that the grammar allows is banned"));
  masked.first_mask.pop_back();
  EXPECT_THAT(run(*engine, {masked}).front().error_message, HasSubstr("A mask has 6 words"));
}

}  // namespace
}  // namespace tailrace
