// The loop that runs ahead, on a device that behaves as a GPU does, must give the bits that the CPU gives in step.
#include "engine/engine.h"

#include <random>
#include <thread>

#include "engine/engine_rig.h"

namespace tailrace {
namespace {

using testing::HasSubstr;
using namespace std::chrono_literals;

/// Draws on every feature. Prompts share prefixes.
Request random_request(std::mt19937& random) {
  const auto below = [&](int bound) { return static_cast<int>(random() % bound); };
  const int length = 1 + below(below(2) == 0 ? 300 : 70);
  const int max_new_tokens = below(4) == 0 ? below(3) : below(150);
  Request request = request_of(length, max_new_tokens, below(3));
  request.temperature = below(3);
  request.top_k = below(2) * 20;
  request.repetition_penalty = 1 + 0.3 * below(2);
  request.frequency_penalty = 0.5 * below(2);
  request.seed = random();
  request.min_new_tokens = below(2) * 10;
  if (below(2) == 0) request.stop_token_ids = {below(100), below(100), below(100)};
  for (int token = below(2) * 190; token > 0; --token) request.logit_bias[token] = 0.1 * below(20);
  request.logprobs = below(3) == 0 ? below(300) : -1;
  request.prompt_logprobs = below(8) == 0;
  request.output_logits = below(8) == 0 ? OutputRows::all : static_cast<OutputRows>(below(2));
  request.output_hidden_states = below(12) == 0 ? OutputRows::all : static_cast<OutputRows>(below(2));
  request.stream = below(2) == 0;
  if (below(4) == 0) {
    const int first = below(length);
    const int rows = 1 + below(length - first);
    std::vector<float> values(std::size_t{kTinyWidth} * rows);
    for (float& value : values) value = static_cast<float>(below(200) - 100) / 100;
    request.embeddings = {{first, rows, kTinyWidth, std::make_shared<std::vector<float>>(values)}};
  }
  return request;
}

class RunAhead : public EngineRig {
 protected:
  RunAhead() : EngineRig(write_tiny_model) {}
};

INSTANTIATE_TEST_SUITE_P(Paces, RunAhead, testing::Values(Pace::latest, Pace::earliest));

TEST_P(RunAhead, GivesTheSameBitsThroughEveryFeature) {
  std::mt19937 random(1);
  std::vector<Request> requests(60);
  for (Request& request : requests) request = random_request(random);
  const std::vector<Update> expected = run_alone_in_step(requests);
  EXPECT_TRUE(std::ranges::any_of(expected, [](auto& update) { return update.finish_reason == FinishReason::stop; }));

  for (const auto& [sequences, prompt_rows, pages] : {std::array{7, 33, 10}, {3, 1, 8}, {24, 700, 40}}) {
    SCOPED_TRACE(sequences);
    probe.steps = 0;
    const auto engine = open(sequences, prompt_rows, pages);
    const std::vector<Update> found = run(*engine, requests);
    for (std::size_t index = 0; index < found.size(); ++index) expect_same(found[index], expected[index]);
    EXPECT_TRUE(std::ranges::any_of(found, [](const Update& update) { return update.cached_tokens > 0; }));
    EXPECT_EQ(engine->stats().pages_in_use, 0);
  }
  EXPECT_GT(probe.padding_rows, 0);
  EXPECT_GT(probe.graph_launches, 100);
}

TEST_P(RunAhead, PreemptsRequestsWhoseTokensAreStillOnTheDevice) {
  std::vector<Request> requests;
  for (unsigned seed = 0; seed < 10; ++seed) {
    Request& request = requests.emplace_back(request_of(20 + static_cast<int>(seed), 280, seed));
    request.temperature = 1;
    request.presence_penalty = 1;
    request.output_logits = seed % 2 == 0 ? OutputRows::all : OutputRows::generation;
  }
  const auto engine = open(5, 50, 8);
  const std::vector<Update> found = run(*engine, requests);
  const std::vector<Update> expected = run_alone_in_step(requests);
  for (std::size_t index = 0; index < found.size(); ++index) expect_same(found[index], expected[index]);
  EXPECT_GT(engine->stats().preemptions, 4);
}

TEST_P(RunAhead, SamplesMoreSequencesThanOnePassOfTheHeadHolds) {
  std::vector<Request> requests;
  for (unsigned seed = 0; seed < 300; ++seed) {
    Request& request = requests.emplace_back(request_of(3, 4, seed));
    request.logprobs = 2;
    request.logit_bias[static_cast<int>(seed % 100)] = 5;
  }
  const std::vector<Update> found = run(*open(300, 1000, 300), requests);
  const std::vector<Update> expected = run_alone_in_step(requests);
  for (std::size_t index = 0; index < found.size(); ++index) expect_same(found[index], expected[index]);
}

TEST_P(RunAhead, CopiesOnceEachWayAStepAndWastesNoStep) {
  options.speculative_method = "none";
  const auto engine = open(64, 1000, 100);
  probe.uploads = 0;
  probe.bytes_uploaded = 0;
  run(*engine, {request_of(10, 50), request_of(10, 50), request_of(10, 50)});
  EXPECT_EQ(probe.steps, 50);
  EXPECT_EQ(probe.graph_launches, 49);
  EXPECT_EQ(probe.steps_ahead, 49);
  EXPECT_EQ(probe.uploads, 50);
  EXPECT_EQ(probe.downloads, 50);
  EXPECT_LT(probe.bytes_uploaded, 50U * 900);
  run(*engine, {request_of(500, 1, 1)});
  EXPECT_EQ(probe.steps, 51);
}

TEST_P(RunAhead, LeavesOthersUntouchedByCancellations) {
  std::vector<Request> requests;
  for (unsigned seed = 0; seed < 24; ++seed) {
    requests.push_back(request_of(70, seed % 2 == 0 ? 60 : -1, seed / 4));
    requests.back().stream = true;
  }
  const auto engine = open(6, 100, 64);
  const std::vector<RequestId> ids = engine->submit(requests);
  engine->cancel(ids.back());
  const std::vector<Update> found = await(*engine, ids, [&](const Update& update) {
    if (update.request_id % 2 == 1) engine->cancel(update.request_id);
  });
  for (std::size_t index = 0; index < found.size(); ++index) {
    requests[index].max_new_tokens = static_cast<int>(found[index].token_ids.size());
    EXPECT_EQ(found[index].finish_reason, index % 2 == 0 ? FinishReason::length : FinishReason::abort);
  }
  const std::vector<Update> expected = run_alone_in_step(requests);
  for (std::size_t index = 0; index < found.size(); ++index) {
    EXPECT_EQ(found[index].token_ids, expected[index].token_ids);
  }
  EXPECT_EQ(engine->stats().pages_in_use, 0);
}

TEST_P(RunAhead, FailsNonFiniteLogitsAloneAndCachesNoneOfTheirPages) {
  const auto engine = open(4, 100, 20);
  for (const int max_new_tokens : {0, 1, 20}) {
    Request poisoned = request_of(200, max_new_tokens, 1);
    poisoned.prompt[150] = kPoisonedToken;
    const std::vector<Update> found = run(*engine, {poisoned, request_of(10, 30)});
    EXPECT_EQ(found[0].error, ErrorCode::internal_error);
    EXPECT_THAT(found[0].error_message, HasSubstr("bfloat16"));
    expect_same(found[1], run_alone_in_step({request_of(10, 30)})[0]);
    EXPECT_EQ(engine->stats().pages_cached, 0);
  }
}

TEST_P(RunAhead, FailsEveryRequestOnceTheDeviceHas) {
  probe.failing_step = 5;
  const auto engine = open(2, 100, 20);
  for (int round = 0; round < 2; ++round) {
    for (const Update& update : run(*engine, std::vector(5, request_of(10, 30)))) {
      EXPECT_EQ(update.error, ErrorCode::engine_unavailable);
      EXPECT_THAT(update.error_message, HasSubstr("fell off the bus"));
    }
  }
  EXPECT_THAT(engine->stats().fault, HasSubstr("fell off the bus"));
  engine->close();
  EXPECT_TRUE(probe.destroyed);
}

TEST_P(RunAhead, ClosesUnderConcurrentUseAndFreesAll) {
  const auto engine = open(4, 100, 64);
  std::atomic<int> ended = 0;
  std::vector<std::jthread> users;
  users.reserve(4);
  for (int user = 0; user < 4; ++user) {
    users.emplace_back([&, user] {
      for (bool open = true; open;) {
        Request request = request_of(30, 20 * (user + 1));
        request.output_logits = OutputRows::all;
        const RequestId id = engine->submit({request}).front();
        if (user == 0) engine->cancel(id);
        open = engine->wait_for(id).error != ErrorCode::engine_unavailable;
        EXPECT_EQ(engine->stats().fault, "");
        if (++ended >= 30 && user > 1) engine->close();
      }
    });
  }
  users.clear();
  EXPECT_TRUE(probe.destroyed);
  EXPECT_EQ(probe.buffers, 0);
  EXPECT_TRUE(engine->poll(1h).empty());
}

TEST_P(RunAhead, AllocatesWithinWhatIsFreeOrNotAtAll) {
  probe.free_bytes = 100'000;
  EXPECT_THROW(open(16, 500, 0.999), OutOfMemoryError);
  EXPECT_EQ(probe.bytes_allocated, 0U);
  probe.free_bytes = 50'000'000;
  const auto engine = open(16, 500, 0.9999);
  EXPECT_LE(probe.bytes_allocated + engine->info().weight_bytes, probe.free_bytes);
  EXPECT_GT(probe.bytes_allocated + engine->info().weight_bytes, probe.free_bytes * 99 / 100);
}

TEST(Validation, RefusesAReplyWhoseLogitsWouldNotFitTheHost) {
  const RequestContext context{.vocabulary = 1000, .hidden_size = 8, .session_len = 4096, .host_bytes = 800'000};
  Request request = request_of(10, 100, 0);
  request.output_logits = OutputRows::generation;
  EXPECT_NO_THROW(validate(request, context));
  request.max_new_tokens = -1;
  EXPECT_THAT([&] { validate(request, context); },
              testing::ThrowsMessage<InvalidArgumentError>(HasSubstr("4086 new ones")));
}

class Windows : public EngineRig {
 protected:
  Windows() : EngineRig(write_tiny_windowed_model) {}

  void expect_same_bits(int sequences, int prompt_rows, int pages) {
    std::mt19937 random(3);
    std::vector<Request> requests(24);
    for (Request& request : requests) request = random_request(random);
    requests.back() = request_of(400, 5, 7);
    const std::vector<Update> expected = run_alone_in_step(requests);
    const auto engine = open(sequences, prompt_rows, pages);
    const std::vector<Update> found = run(*engine, requests);
    for (std::size_t index = 0; index < found.size(); ++index) expect_same(found[index], expected[index]);
    // The first run puts back whatever the crowd evicted.
    run(*engine, {requests.back()});
    const Update again = run(*engine, {requests.back()}).front();
    expect_same(again, expected.back());
    EXPECT_EQ(again.cached_tokens, 384);
    EXPECT_EQ(engine->stats().pages_in_use, 0);
  }
};

INSTANTIATE_TEST_SUITE_P(Paces, Windows, testing::Values(Pace::latest, Pace::earliest));

TEST_P(Windows, GiveTheSameBitsBesideFullAttention) { expect_same_bits(7, 33, 10); }

TEST_P(Windows, GiveTheSameBitsToSequencesLongerThanThePool) {
  model =
      open_model(folder.path(), {.config_overrides = R"({"layer_types": ["sliding_attention", "sliding_attention"]})"});
  expect_same_bits(4, 33, 4);
}

}  // namespace
}  // namespace tailrace
