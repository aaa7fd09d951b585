#include "engine/nodes/step_message.h"

#include <gtest/gtest.h>

#include <cstring>
#include <limits>

#include "cpu/cpu_device.h"
#include "engine/engine_rig.h"

namespace tailrace {
namespace {

/// Real steps of two ranks: prompts, decoding, drafts, biases, masks and likeliest tokens. There are two page tables.
class StepMessage : public testing::Test {
 protected:
  StepMessage() {
    write_tiny_windowed_model(folder);
    model = open_model(folder.path(), {});
    options.device = "cpu";
    options.devices = {0, 0};
    options.num_threads = 2;
    options.session_len = 128;
    options.max_batch_size = 3;
    options.max_prefill_token_num = 4;
    options.cache_max_entry_count = 4;
    std::vector<Request> requests{request_of(2, 7), request_of(7, 2, 1), request_of(2, 1, 2)};
    options.fixed_drafts = true;
    requests[0].replayed_tokens.assign(7, 5);
    requests[0].logprobs = 3;
    requests[0].repetition_penalty = 1.5;
    requests[0].temperature = 1;
    requests[2].allowed_token_ids = {1, 2, 3};
    Engine engine(model, choose_devices(options), options, nullptr,
                  {.send = [this](const StepInputs& order) { messages.push_back(encode_step(order)); }});
    run(engine, requests);

    // A rank of a sole device takes the same inputs, and needs no partner to run them.
    group = std::make_unique<RankGroup>(model, ChosenDevices::sole(cpu::create_device("", 1), true));
    plan = group->plan(options);
    group->load(plan, nullptr);
  }

  StepInputs decode(std::string_view message) const { return decode_step(message, group->first().capacity(), plan); }

  template <typename Value>
  static Value& input(StepInputs& order, std::size_t offset) {
    return *reinterpret_cast<Value*>(&order.inputs[offset]);
  }

  test_files::TemporaryFolder folder;
  Model model;
  EngineOptions options;
  std::vector<Message> messages;
  std::unique_ptr<RankGroup> group;
  MemoryPlan plan;
};

TEST_F(StepMessage, RealStepsPassUnchangedAndTruncatedOnesDoNot) {
  EXPECT_TRUE(std::ranges::any_of(messages, [&](const Message& message) { return decode(message).decode_width > 1; }));
  for (const Message& message : messages) {
    EXPECT_EQ(encode_step(decode(message)), message);
    EXPECT_LE(message.size(), longest_step_message(group->first().capacity()));
    EXPECT_THROW(decode(message + '\0'), DeviceError);
    for (std::size_t size = 0; size < message.size(); ++size)
      EXPECT_THROW(decode(message.substr(0, size)), DeviceError);
  }
}

TEST_F(StepMessage, EachIndexIsHeldToItsCapacity) {
  StepInputs good = decode(messages.front());
  const InputLayout layout(good);
  const auto expect_limit = [&](std::size_t offset, std::int32_t last_allowed, std::int32_t first_refused) {
    StepInputs order = good;
    input<std::int32_t>(order, offset) = last_allowed;
    EXPECT_NO_THROW(decode(encode_step(order))) << "at " << offset;
    input<std::int32_t>(order, offset) = first_refused;
    EXPECT_THROW(decode(encode_step(order)), DeviceError) << "at " << offset;
  };
  expect_limit(offsetof(BatchRow, token), kTinyVocabulary - 1, kTinyVocabulary);
  expect_limit(offsetof(BatchRow, token), 0, -1);
  expect_limit(offsetof(BatchRow, position), kMaxSessionLength - 1, kMaxSessionLength);
  expect_limit(offsetof(BatchRow, height_offset), kMaxSessionLength - 1, kMaxSessionLength);
  expect_limit(offsetof(BatchRow, width_offset), 0, -1);
  expect_limit(offsetof(BatchRow, sees_ahead), 1, 2);
  expect_limit(offsetof(BatchRow, adapter), -1, kImageAdapter);
  good.image_rows = 1;
  expect_limit(offsetof(BatchRow, adapter), kImageAdapter, kFirstLora);
  // Two blocks of three columns. The pool has 4 pages for each table, and the history has a session's 2 more.
  ASSERT_EQ(good.page_entries, 6U);
  for (std::size_t entry = 0; entry < good.page_entries; ++entry) {
    const int pages = entry % 3 == 0 ? 10 : 8;
    expect_limit(layout.pages + entry * sizeof(std::int32_t), pages - 1, pages);
    expect_limit(layout.pages + entry * sizeof(std::int32_t), 0, -1);
  }
  expect_limit(layout.sequences + offsetof(BatchSequence, first_block), 1, 2);
  expect_limit(layout.sequences + offsetof(BatchSequence, first_block), 0, -1);
  expect_limit(layout.output_rows, good.rows - 1, good.rows);
  const int slots = group->first().capacity().sequences;
  expect_limit(layout.slot_uses + offsetof(SlotUse, slot), slots - 1, slots);
  expect_limit(layout.slot_uses + offsetof(SlotUse, draws), 1, 2);
  expect_limit(layout.slot_uses + offsetof(SlotUse, first_draw), good.outputs - 1, good.outputs);
  expect_limit(layout.sample_rows + offsetof(SampleRow, forced_token), kTinyVocabulary - 1, kTinyVocabulary);
  expect_limit(layout.sample_rows + offsetof(SampleRow, top_count), kTinyVocabulary, kTinyVocabulary + 1);
  EXPECT_THROW(decode_masks("odd", good), DeviceError);
  const auto masks = static_cast<std::int32_t>(good.mask_words / mask_words(kTinyVocabulary));
  expect_limit(layout.sample_rows + offsetof(SampleRow, mask), masks - 1, masks);
}

// An index this large that got through would reach far outside its buffer, and end the program.
TEST_F(StepMessage, AnyWordMadeHugeIsRefusedOrRunsHarmlessly) {
  int refused = 0;
  for (const Message& message : messages) {
    for (std::size_t offset = 0; offset < message.size(); offset += sizeof(std::int32_t)) {
      for (const std::int32_t word : {std::numeric_limits<std::int32_t>::min(), -(1 << 28), 1 << 28, 0x7fffffff}) {
        Message changed = message;
        std::memcpy(&changed[offset], &word, sizeof word);
        try {
          StepInputs order = decode(changed);
          order.embedding_rows = order.image_rows = 0;  // As on a rank above 0, there are no such rows.
          const TokenMask masks(order.mask_words, 0xffU);
          group->first().run_layers(order, order.inputs);
          group->first().run_head(order, order.inputs, masks.data(), nullptr);
        } catch (const DeviceError&) {
          ++refused;
        }
      }
    }
  }
  EXPECT_GT(refused, 100);
}

}  // namespace
}  // namespace tailrace
