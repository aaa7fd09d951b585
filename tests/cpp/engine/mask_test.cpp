// Requests whose every draw needs a mask, through the loop that runs ahead.
#include <future>
#include <thread>
#include <utility>

#include "engine/engine_rig.h"

namespace tailrace {
namespace {

using testing::HasSubstr;

/// Longer than any mask takes, so that none is late.
constexpr double kEndlessWait = 100;

/// Allows a third of the tokens, which changes with every token drawn.
class Thirds final : public Grammar {
 public:
  /// Called with the count of tokens so far, before each later mask. It returns whether anything may follow.
  using Hook = std::function<bool(int tokens)>;

  explicit Thirds(Hook hook = nullptr) : hook_(std::move(hook)) { allow_after(0); }

  const TokenMask& mask() const override { return mask_; }
  std::unique_ptr<Grammar> fork() const override { return std::make_unique<Thirds>(*this); }
  bool advance(std::int32_t token) override {
    allow_after(token);
    return !hook_ || hook_(++tokens_);
  }

 private:
  void allow_after(std::int32_t previous) {
    mask_.assign(mask_words(kTinyVocabulary), 0);
    for (int token = (previous + 1) % 3; token < kTinyVocabulary; token += 3) mask_[token / 32] |= 1U << (token % 32);
  }

  Hook hook_;
  TokenMask mask_;
  int tokens_ = 0;
};

bool keeps_to_thirds(const std::vector<std::int32_t>& tokens) {
  int previous = 0;
  return std::ranges::all_of(tokens, [&](int token) { return token % 3 == (std::exchange(previous, token) + 1) % 3; });
}

Request masked_request(int max_new_tokens, unsigned seed = 0, Thirds::Hook hook = nullptr) {
  Request request = request_of(20 + static_cast<int>(seed % 8), max_new_tokens, seed);
  request.temperature = 1;
  request.grammar = std::make_shared<Thirds>(std::move(hook));
  return request;
}

bool dawdle(int tokens) {
  if (tokens % 16 < 3) std::this_thread::sleep_for(std::chrono::milliseconds(25));
  return true;
}

class Masks : public EngineRig {
 protected:
  Masks() : EngineRig(write_tiny_model) {}
};

INSTANTIATE_TEST_SUITE_P(Paces, Masks, testing::Values(Pace::latest, Pace::earliest));

TEST_P(Masks, CostNoStepAndKeepTwoInFlightAloneOrInACrowd) {
  options.speculative_method = "none";
  options.mask_wait_seconds = kEndlessWait;
  for (const auto& [masked, free] : {std::pair(1, 0), std::pair(8, 0), std::pair(1, 7)}) {
    std::vector<Request> requests;
    requests.reserve(masked + free);
    for (int seed = 0; seed < masked + free; ++seed) {
      requests.push_back(seed < masked ? masked_request(30, seed) : request_of(9, 30, seed));
    }
    probe.steps = 0;
    probe.covered_waits = 0;
    const auto engine = open(8, 500, 20);
    const int unstaged_in_loading = probe.unstaged_uploads;
    const std::vector<Update> found = run(*engine, requests);
    EXPECT_EQ(engine->stats().steps, 30);
    EXPECT_EQ(probe.covered_waits, 29);
    EXPECT_EQ(probe.unstaged_uploads, unstaged_in_loading);
    EXPECT_TRUE(keeps_to_thirds(found.front().token_ids));
  }
}

TEST_P(Masks, FollowDraftsUpToWhereTheGrammarEndsOrFails) {
  options.mask_wait_seconds = kEndlessWait;
  options.fixed_drafts = true;
  std::vector<Request> requests;
  for (int seed = 0; seed < 24; ++seed) {
    const auto hook = [seed](int tokens) {
      if (tokens == 40 + seed && seed % 3 == 1) throw InvalidArgumentError("Too hard.");
      return tokens != 40 + seed || seed % 3 == 0;
    };
    Request& request = requests.emplace_back(masked_request(90, seed, hook));
    request.temperature = 0.3 * (seed % 2);
    request.allowed_token_ids = {3, 4, 5, 6, 7};
    request.logprobs = 1;
  }
  const auto engine = open(4, 500, 20);
  const std::vector<Update> found = run(*engine, requests);
  const std::vector<Update> expected = run_alone_in_step(requests);
  for (std::size_t index = 0; index < found.size(); ++index) {
    EXPECT_EQ(found[index].token_ids.size(), index % 3 == 0 ? 90 : 40 + index);
    EXPECT_EQ(found[index].token_ids, expected[index].token_ids);
    EXPECT_EQ(found[index].logprobs, expected[index].logprobs);
    EXPECT_EQ(found[index].finish_reason, expected[index].finish_reason);
    EXPECT_EQ(found[index].error_message, expected[index].error_message);
  }
  EXPECT_GT(engine->stats().accepted_drafts, 700);
}

TEST_P(Masks, LateOnesAndPreemptionChangeNoResult) {
  std::vector<Request> requests;
  for (unsigned seed = 0; seed < 8; ++seed) {
    // Long enough on their third pages that some meet there, however late masks stagger them.
    Request& request = requests.emplace_back(masked_request(164, seed));
    request.prompt_logprobs = seed == 2;
    request.logprobs = 2;
    request.repetition_penalty = 1.2;
    request.output_logits = seed < 2 ? OutputRows::generation : OutputRows::none;
    if (seed % 3 == 2) request.grammar = nullptr;
  }
  const std::vector<Update> expected = run_alone_in_step(requests);
  for (const int index : {0, 3, 4}) requests[index].grammar = std::make_shared<Thirds>(dawdle);
  const auto engine = open(5, 16, 7);
  const std::vector<Update> found = run(*engine, requests);
  EXPECT_GT(engine->stats().preemptions, 0);
  EXPECT_GT(engine->stats().late_masks, 0);
  for (std::size_t index = 0; index < found.size(); ++index) {
    expect_same(found[index], expected[index]);
    EXPECT_EQ(keeps_to_thirds(found[index].token_ids), index % 3 != 2) << "request " << index;
  }
}

class HybridMasks : public EngineRig {
 protected:
  HybridMasks() : EngineRig(write_tiny_hybrid_model) {}
};

INSTANTIATE_TEST_SUITE_P(Paces, HybridMasks, testing::Values(Pace::latest, Pace::earliest));

TEST_P(HybridMasks, ARowThatIsRepeatedForALateOneEntersTheStateOnce) {
  std::vector<Request> requests{masked_request(50, 0), masked_request(50, 1), request_of(9, 50, 2)};
  for (Request& request : requests) request.logprobs = 2;
  const std::vector<Update> expected = run_alone_in_step(requests);
  requests.front().grammar = std::make_shared<Thirds>(dawdle);
  for (const bool has_drafts : {false, true}) {
    options.speculative_method = has_drafts ? "lookup" : "none";
    options.fixed_drafts = has_drafts;
    probe.steps = 0;
    const auto engine = open(4, 500, 20);
    const std::vector<Update> found = run(*engine, requests);
    EXPECT_GT(engine->stats().late_masks, 0);
    for (std::size_t index = 0; index < found.size(); ++index) expect_same(found[index], expected[index]);
  }
}

TEST_P(Masks, DeadMakersHoldUpNeitherFreeNorMaskedRequestsAndCanBeCancelled) {
  const auto engine = open(24, 500, 40);
  std::promise<void> revival;
  const auto hang = [revived = revival.get_future().share()](int) {
    revived.wait();
    return true;
  };
  // More of them than there are threads at first.
  const std::vector<RequestId> stuck = engine->submit(std::vector(20, masked_request(9, 0, hang)));
  const std::vector<Request> others{request_of(70, 40, 1), masked_request(40, 2)};
  const std::vector<Update> found = run(*engine, others);
  const std::vector<Update> expected = run_alone_in_step(others);
  for (const int index : {0, 1}) expect_same(found[index], expected[index]);

  engine->cancel(stuck[0]);
  const Update cancelled = engine->wait_for(stuck[0]);
  EXPECT_EQ(cancelled.finish_reason, FinishReason::abort);
  EXPECT_EQ(cancelled.token_ids.size(), 1);
  revival.set_value();
  const Update unhindered = run_alone_in_step({masked_request(9)}).front();
  for (const Update& update : await(*engine, {stuck.begin() + 1, stuck.end()})) expect_same(update, unhindered);
  EXPECT_EQ(engine->stats().pages_in_use, 0);
}

TEST_P(Masks, AGrammarEndsOrFailsItsRequestAlone) {
  std::vector<Request> requests{masked_request(50, 0, [](int tokens) { return tokens < 5; }),
                                masked_request(50, 1, [](int) -> bool { throw InvalidArgumentError("Too hard."); }),
                                masked_request(50, 2), masked_request(50, 3)};
  requests[2].allowed_token_ids = {3, 4, 5, 6, 7, 8};
  requests[3].allowed_token_ids = {3};
  const std::vector<Update> found = run(*open(4, 500, 20), requests);
  EXPECT_EQ(found[0].finish_reason, FinishReason::complete);
  EXPECT_EQ(found[0].token_ids.size(), 5);
  EXPECT_EQ(found[1].error, ErrorCode::invalid_request);
  EXPECT_EQ(found[1].error_message, "Too hard.");
  EXPECT_EQ(found[2].token_ids.size(), 50);
  EXPECT_TRUE(keeps_to_thirds(found[2].token_ids));
  EXPECT_THAT(found[2].token_ids, testing::Each(testing::AllOf(testing::Ge(3), testing::Le(8))));
  EXPECT_THAT(found[3].error_message, HasSubstr("that the grammar allows in allowed_token_ids is banned"));
}

TEST_P(Masks, EveryRankDrawsUnderTheSameOnes) {
  options.device = "cpu";
  options.devices = {0, 0, 0};
  options.num_threads = 3;
  options.cache_max_entry_count = 20;
  options.enable_prefix_caching = false;
  Engine engine(model, choose_devices(options), options, nullptr);
  std::vector<Request> requests{masked_request(20), request_of(9, 20), masked_request(20, 1)};
  for (Request& request : requests) request.logprobs = 0;
  const std::vector<Update> expected = run(engine, requests);
  requests[0].grammar = std::make_shared<Thirds>(dawdle);
  const std::vector<Update> found = run(engine, requests);
  EXPECT_GT(engine.stats().late_masks, 0);
  EXPECT_TRUE(keeps_to_thirds(found[0].token_ids));
  for (const int index : {0, 1, 2}) expect_same(found[index], expected[index]);
}

}  // namespace
}  // namespace tailrace
