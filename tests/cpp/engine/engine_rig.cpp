#include "engine/engine_rig.h"

#include <map>
#include <random>

#include "cpu/cpu_device.h"

namespace tailrace {

Request request_of(int length, int max_new_tokens, unsigned seed) {
  std::mt19937 random(seed);
  Request request;
  for (int token = 0; token < length; ++token) request.prompt.push_back(static_cast<int>(random() % kPoisonedToken));
  request.max_new_tokens = max_new_tokens;
  request.bad_token_ids = {kPoisonedToken};
  return request;
}

std::vector<Update> await(Engine& engine, const std::vector<RequestId>& ids,
                          const std::function<void(const Update&)>& on_update) {
  std::map<RequestId, Update> merged;
  for (std::size_t ended = 0; ended < ids.size();) {
    std::vector<Update> updates = engine.poll(std::chrono::seconds(120));
    if (updates.empty()) throw Error("The engine has stalled.");
    for (Update& update : updates) {
      if (on_update) on_update(update);
      Update& whole = merged[update.request_id];
      EXPECT_EQ(whole.finish_reason, FinishReason::none) << "an update came after the last";
      ended += update.finish_reason == FinishReason::none ? 0 : 1;
      whole.extend(std::move(update));
    }
  }
  std::vector<Update> results;
  results.reserve(ids.size());
  for (const RequestId id : ids) results.push_back(std::move(merged.at(id)));
  return results;
}

std::vector<Update> run(Engine& engine, const std::vector<Request>& requests) {
  return await(engine, engine.submit(requests));
}

namespace {

std::vector<std::pair<int, float>> flat_top_logprobs(const Update& update) {
  std::vector<std::pair<int, float>> flat;
  for (const auto& top : update.top_logprobs) {
    for (const TokenLogprob& entry : top) flat.emplace_back(entry.token, entry.logprob);
  }
  return flat;
}

}  // namespace

void expect_same(const Update& found, const Update& expected) {
  ASSERT_EQ(found.error_message, "");
  EXPECT_EQ(found.finish_reason, expected.finish_reason);
  ASSERT_EQ(found.token_ids, expected.token_ids);
  EXPECT_EQ(found.logprobs, expected.logprobs);
  EXPECT_EQ(flat_top_logprobs(found), flat_top_logprobs(expected));
  EXPECT_EQ(found.prompt_logprobs, expected.prompt_logprobs);
  EXPECT_EQ(found.logits, expected.logits);
  EXPECT_EQ(found.hidden_states, expected.hidden_states);
}

EngineRig::EngineRig(void (*write_model)(const test_files::TemporaryFolder&)) {
  write_model(folder);
  model = open_model(folder.path(), {});
}

std::unique_ptr<Engine> EngineRig::open(int sequences, int prompt_rows, double cache_max_entry_count) {
  options.max_batch_size = sequences;
  options.max_prefill_token_num = prompt_rows;
  options.cache_max_entry_count = cache_max_entry_count;
  return std::make_unique<Engine>(model, ChosenDevices::sole(create_deferred_device(GetParam(), probe), false), options,
                                  nullptr);
}

std::vector<Update> EngineRig::run_alone_in_step(const std::vector<Request>& requests) const {
  EngineOptions alone;
  alone.max_batch_size = 1;
  alone.enable_prefix_caching = false;
  alone.speculative_method = "none";
  Engine engine(model, ChosenDevices::sole(cpu::create_device("", 1), true), alone, nullptr);
  return run(engine, requests);
}

}  // namespace tailrace
