// Drafts, through the loop that runs ahead, must leave every result as plain decoding on the CPU gives it.
#include <array>
#include <numeric>
#include <random>

#include "backends/planned_gpus.h"
#include "engine/engine_rig.h"
#include "engine/speculation/budget.h"

namespace tailrace {
namespace {

/// With so few tokens to draw from, many drafts are right and many wrong.
Request repetitive_request(std::mt19937& random) {
  const auto below = [&](int bound) { return static_cast<int>(random() % bound); };
  const int length = 1 + below(130);
  const int max_new_tokens = 1 + below(350);
  Request request = request_of(length, max_new_tokens, below(3));
  const int kinds = 1 + below(3);
  for (int token = 0; token < kinds; ++token) request.logit_bias[token] = 40;
  // One token in fifty or so is the stop token, which the prompt has after such runs.
  if (below(2) == 0) request.stop_token_ids = {7};
  request.logit_bias[7] = 20;
  for (int index = 64; index < length; ++index) request.prompt[index] = index % 9 == 0 ? 7 : below(kinds);
  request.min_new_tokens = below(2) * below(40);
  request.temperature = below(3) * 3;
  request.top_p = 1 - 0.005 * below(2);
  request.frequency_penalty = 0.3 * below(2);
  request.repetition_penalty = 1 + 0.1 * below(2);
  request.seed = random();
  request.logprobs = below(4) - 1;
  request.output_logits = static_cast<OutputRows>(below(3));
  request.output_hidden_states = static_cast<OutputRows>(below(2));
  request.stream = below(2) == 0;
  return request;
}

std::vector<Request> repetitive_requests(int count) {
  std::mt19937 random(count);
  std::vector<Request> requests(count);
  for (Request& request : requests) request = repetitive_request(random);
  return requests;
}

Request replaying(std::vector<std::int32_t> prompt, std::vector<std::int32_t> reply) {
  Request request;
  request.prompt = std::move(prompt);
  request.max_new_tokens = static_cast<int>(reply.size());
  request.replayed_tokens = std::move(reply);
  return request;
}

/// No token comes twice.
std::vector<std::int32_t> distinct_tokens(int count) {
  std::vector<std::int32_t> tokens(count);
  std::iota(tokens.begin(), tokens.end(), 0);
  return tokens;
}

class Drafts : public EngineRig {
 protected:
  Drafts() : EngineRig(write_tiny_windowed_model) {}
};

INSTANTIATE_TEST_SUITE_P(Paces, Drafts, testing::Values(Pace::latest, Pace::earliest));

TEST_P(Drafts, ChangeNoBitAtStopsLimitsPageEdgesOrPreemptions) {
  const std::vector<Request> requests = repetitive_requests(32);
  const std::vector<Update> expected = run_alone_in_step(requests);
  EXPECT_GT(std::ranges::count(expected, FinishReason::stop, &Update::finish_reason), 3);
  for (const auto& [sequences, pages, most, is_fixed] :
       {std::array{6, 8, 0, 1}, {1, 8, 3, 1}, {20, 60, 0, 1}, {3, 8, 0, 0}}) {
    SCOPED_TRACE(sequences);
    probe.steps = 0;
    options.num_speculative_tokens = most;
    options.fixed_drafts = is_fixed != 0;
    const auto engine = open(sequences, 100, pages);
    const std::vector<Update> found = run(*engine, requests);
    for (std::size_t index = 0; index < found.size(); ++index) expect_same(found[index], expected[index]);
    const EngineStats stats = engine->stats();
    EXPECT_GT(stats.accepted_drafts, 500);
    EXPECT_GT(stats.draft_tokens - stats.accepted_drafts, 500);
    EXPECT_GT(stats.accepted_by_position.back(), 0);
    EXPECT_EQ(stats.pages_in_use, 0);
    EXPECT_TRUE(sequences != 6 || stats.preemptions > 0);
  }
}

TEST_P(Drafts, AStopOrCancellationInsideOneLeavesOnlyRightPagesInTheCache) {
  options.fixed_drafts = true;
  const auto engine = open(4, 200, 64);
  // The reply repeats the prompt, and its stop token falls on each side of a page's edge.
  for (int stop = 18; stop < 36; ++stop) {
    SCOPED_TRACE(stop);
    std::vector<std::int32_t> text = distinct_tokens(100);
    std::ranges::rotate(text, text.begin() + stop);
    Request first = replaying(text, text);
    first.stream = true;
    if (stop % 3 != 0) first.stop_token_ids = {text[stop]};
    const std::vector<RequestId> ids = engine->submit({first});
    const Update cut = await(*engine, ids, [&](const Update& update) {
                         if (stop % 3 == 0 && update.token_ids.size() > 1) engine->cancel(ids.front());
                       }).front();
    EXPECT_TRUE(stop % 3 == 0 || std::ssize(cut.token_ids) == stop + 1);
    Request next = request_of(40, 3, stop);
    next.prompt.insert(next.prompt.begin(), cut.token_ids.begin(), cut.token_ids.end());
    next.prompt.insert(next.prompt.begin(), text.begin(), text.end());
    next.output_logits = OutputRows::generation;
    const Update found = run(*engine, {next}).front();
    expect_same(found, run_alone_in_step({next}).front());
    EXPECT_TRUE(stop % 3 == 0 || found.cached_tokens == (stop < 27 ? 64 : 128));
  }
}

TEST_P(Drafts, ARepeatedTextTakesFewStepsEachOneGraphWithTwoInFlight) {
  const auto engine = open(4, 200, 20);
  const std::vector<std::int32_t> text = distinct_tokens(190);
  probe.uploads = 0;
  EXPECT_EQ(run(*engine, {replaying(text, text)}).front().token_ids, text);
  EXPECT_LT(probe.steps, 25);
  EXPECT_EQ(probe.graph_launches, probe.steps - 1);
  EXPECT_EQ(probe.steps_ahead, probe.steps - 1);
  EXPECT_EQ(probe.uploads, probe.steps);
  EXPECT_EQ(probe.downloads, probe.steps);
}

TEST_P(Drafts, ComeFromNoOtherRequest) {
  options.fixed_drafts = true;
  const auto engine = open(4, 200, 20);
  const Request request = replaying({195}, distinct_tokens(190));
  for (int round = 0; round < 2; ++round) run(*engine, {request, request});
  EXPECT_GT(engine->stats().draft_tokens, 0);
  EXPECT_EQ(engine->stats().accepted_drafts, 0);
}

TEST_P(Drafts, StopWhileTheyAreWrongAndStartAgainOnceTheyAreRight) {
  // Every token has been seen before, but no pair has. Then the text repeats.
  constexpr int kPrime = 61;
  std::vector<std::int32_t> wrong;
  for (int index = kPrime; index < 7 * kPrime; ++index) wrong.push_back(index / kPrime * index % kPrime);
  std::vector<std::int32_t> twice = wrong;
  twice.insert(twice.end(), wrong.begin(), wrong.end());
  const auto engine = open(4, 200, 20);
  run(*engine, {replaying({195}, wrong)});
  const EngineStats first = engine->stats();
  EXPECT_EQ(first.accepted_drafts, 0);
  EXPECT_LT(first.draft_rounds, std::ssize(wrong) / 4);
  run(*engine, {replaying({195}, twice)});
  EXPECT_GT(engine->stats().accepted_drafts, 0.8 * static_cast<double>(wrong.size()));
}

TEST_P(Drafts, AnImposedLengthIsTheMean) {
  options.fixed_drafts = true;
  Request request = request_of(5, 1000);
  request.imposed_length = 3.7;
  const auto engine = open(8, 200, 200);
  run(*engine, std::vector(8, request));
  const EngineStats stats = engine->stats();
  EXPECT_NEAR(1 + static_cast<double>(stats.accepted_drafts) / static_cast<double>(stats.draft_rounds), 3.7, 0.25);
}

/// The drafts that each of so many sequences gets, where all have just had a right draft from a match of this length.
int drafts_each(const Model& model, int sequences, int match, int length = 100) {
  DraftBudget budget(model, *plan_gpus({}, 0).devices.front(), false);
  DraftForecast forecast(0);
  forecast.observe({.newest = length, .gained = 1, .match = match});
  std::vector offers(sequences, DraftOffer{.length = length, .most = kMaxDrafts});
  const std::vector<const DraftForecast*> forecasts(sequences, &forecast);
  budget.share_out(offers, forecasts, false);
  return offers.front().drafts;
}

TEST(Budget, FollowsTheLoadAndTheOddsDownToNoDrafts) {
  const test_files::TemporaryFolder folder;
  write_tiny_model(folder);
  Model model = open_model(folder.path(), {});
  // The sizes of a model of 7 billion weights in 4 bits.
  LayerSpec layer = model.decoder.layers.front();
  for (SublayerSpec& sublayer : layer) {
    sublayer.visit_matrices([](MatrixSource& matrix) {
      const StoredMatrix large{.format = WeightFormat::awq,
                               .outputs = 13312,
                               .inputs = 4096,
                               .weight = {},
                               .zeros = {},
                               .scales = {},
                               .bias = {}};
      matrix.slices = {{std::make_shared<StoredMatrix>(large), 0, large.outputs}};
    });
  }
  model.decoder.layers.assign(32, layer);
  EXPECT_EQ(drafts_each(model, 1, kLongestMatch), kMaxDrafts);
  EXPECT_THAT(drafts_each(model, 1, 1), testing::AllOf(testing::Ge(1), testing::Le(7)));
  EXPECT_THAT(drafts_each(model, 32, kLongestMatch), testing::AllOf(testing::Ge(1), testing::Le(7)));
  EXPECT_EQ(drafts_each(model, 64, 1), 0);
  EXPECT_EQ(drafts_each(model, 300, kLongestMatch), 0);
}

}  // namespace
}  // namespace tailrace
