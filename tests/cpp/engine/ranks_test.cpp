// Several ranks: the shards, the plan, the threads and their faults.
#include <gmock/gmock.h>

#include "base/error.h"
#include "engine/engine_rig.h"
#include "layers/attention.h"

namespace tailrace {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

MatrixSource unread_matrix(int outputs, int inputs) {
  const auto stored = std::make_shared<StoredMatrix>();
  stored->outputs = outputs;
  stored->inputs = inputs;
  return {{{stored, 0, outputs}}};
}

/// A head is one output of `qkv` here.
void check_head_shards(int kv_heads, int group, int ranks) {
  const int query_heads = kv_heads * group;
  const AttentionSpec whole{
      {query_heads, kv_heads, 1}, unread_matrix(query_heads + 2 * kv_heads, 1), unread_matrix(1, query_heads)};
  int next = 0;
  for (int rank = 0; rank < ranks; ++rank) {
    const AttentionSpec part = whole.shard({rank, ranks});
    const int queries = part.heads.query_heads;
    const int keys = part.heads.kv_heads;
    ASSERT_TRUE(rank > 0 || queries > 0);
    ASSERT_EQ(queries == 0, keys == 0);
    if (queries == 0) continue;
    ASSERT_EQ(queries % keys, 0);
    ASSERT_EQ(part.output.first_input, next);
    ASSERT_EQ(part.output.inputs(), queries);
    std::vector<int> heads;
    for (const MatrixSlice& slice : part.qkv.slices) {
      for (int output = 0; output < slice.outputs; ++output) heads.push_back(slice.first_output + output);
    }
    ASSERT_EQ(std::ssize(heads), queries + 2 * keys);
    for (int head = 0; head < queries; ++head, ++next) {
      const int key = queries + head / (queries / keys);
      ASSERT_EQ(heads[head], next);
      ASSERT_EQ(heads[key], query_heads + next / group);
      ASSERT_EQ(heads[key + keys], query_heads + kv_heads + next / group);
    }
  }
  ASSERT_EQ(next, query_heads);
}

TEST(Shards, EveryQueryHeadHasOneRankThatHoldsItsKvHead) {
  for (int kv_heads = 1; kv_heads <= 9; ++kv_heads) {
    for (int group = 1; group <= 17; ++group) {
      for (int ranks = 1; ranks <= 20; ++ranks) ASSERT_NO_FATAL_FAILURE(check_head_shards(kv_heads, group, ranks));
    }
  }
}

MemoryFacts rank_with(double free_bytes, std::size_t page_bytes) {
  return {.device = "GPU",
          .traits = gpu_traits(),
          .free_bytes = static_cast<std::size_t>(free_bytes),
          .weight_bytes = 4'000'000'000,
          .page_bytes = page_bytes,
          .context_limit = 1 << 20,
          .step_bytes = [](const SchedulerLimits& limits) { return std::size_t{1'000'000} * limits.sequences; }};
}

TEST(RankPlans, TheSmallestPoolServesAll) {
  EngineOptions options;
  options.cache_max_entry_count = 0.5;
  // The small GPU decides the batch, and the large one, with its larger pages, the pool.
  const std::vector<MemoryFacts> gpus = {rank_with(24e9, 1'000'000), rank_with(80e9, 8'000'000)};
  const MemoryPlan plan = plan_memory(gpus, options, nullptr);
  EXPECT_EQ(plan.limits.sequences, 256);
  EXPECT_EQ(plan.limits.pages, (80'000 - 4000 - 256) / 2 / 8);
  EXPECT_THAT(plan.notice, HasSubstr(concat("session_len is ", plan.limits.pages * kPageTokens)));
}

TEST(RankPlans, RanksThatShareADeviceShareItsMemory) {
  EngineOptions options;
  options.cache_max_entry_count = 0.5;
  std::vector<MemoryFacts> ranks(2, rank_with(24e9, 1'000'000));
  EXPECT_EQ(plan_memory(on_one_device(ranks), options).limits.pages, (24'000 - 2 * 4256) / 2 / 2);
  ranks.resize(6, ranks.front());
  EXPECT_THAT([&] { plan_memory(on_one_device(ranks), options); },
              ThrowsMessage<OutOfMemoryError>(HasSubstr("which 6 ranks share")));
}

/// Throws in place of its sum number `failing_call`.
class FailingLink final : public Communicator {
 public:
  FailingLink(std::unique_ptr<Communicator> link, int failing_call) : link_(std::move(link)), left_(failing_call) {}

  int rank() const override { return link_->rank(); }
  int ranks() const override { return link_->ranks(); }
  bool fits_in_graphs() const override { return false; }
  std::size_t scratch_bytes(const CommunicatorLimits& limits) const override { return link_->scratch_bytes(limits); }
  void reserve(const CommunicatorLimits& limits) override { link_->reserve(limits); }
  void all_reduce(const Rows& rows) override {
    if (--left_ == 0) throw DeviceError("The GPU fell off the bus.");
    link_->all_reduce(rows);
  }
  void join_columns(const Rows& part, std::span<const int> edges, const Rows& whole) override {
    link_->join_columns(part, edges, whole);
  }
  void pass_on(const Rows& sent, const Rows& received) override { link_->pass_on(sent, received); }
  void abort(const std::string& reason) override { link_->abort(reason); }

 private:
  std::unique_ptr<Communicator> link_;
  int left_;
};

/// The tiny model has one head and one MLP tile, so ranks above 0 add only zeros and every bit must stay as it was.
class SeveralRanks : public EngineRig {
 protected:
  SeveralRanks() : EngineRig(write_tiny_model) {
    options.device = "cpu";
    options.devices = {0, 0, 0};
    options.max_batch_size = 4;
    options.max_prefill_token_num = 50;
    options.cache_max_entry_count = 4;
    for (unsigned seed = 0; seed < 5; ++seed) {
      Request& request = requests.emplace_back(request_of(20 + 9 * static_cast<int>(seed), 130, seed));
      request.temperature = 1;
      request.repetition_penalty = 1.3;
      request.seed = seed;
      request.output_logits = request.output_hidden_states = OutputRows::all;
      for (int token = 0; token < 150; ++token) request.logit_bias[token] = token % 3;
    }
    const auto rows = std::make_shared<std::vector<float>>(std::size_t{2} * kTinyWidth, 0.5F);
    requests[1].embeddings.push_back({3, 2, kTinyWidth, rows});
  }

  std::vector<Request> requests;
};

TEST_F(SeveralRanks, SampleAlikeThroughPreemption) {
  Engine engine(model, choose_devices(options), options, nullptr);
  const std::vector<Update> found = run(engine, requests);
  const std::vector<Update> expected = run_alone_in_step(requests);
  for (std::size_t index = 0; index < found.size(); ++index) expect_same(found[index], expected[index]);
  EXPECT_GT(engine.stats().preemptions, 0);
}

TEST_F(SeveralRanks, AFaultOnAnyRankFailsEveryRequest) {
  for (const int rank : {0, 2}) {
    ChosenDevices chosen = choose_devices(options);
    auto& link = chosen.communicators.ranks[rank];
    link = std::make_unique<FailingLink>(std::move(link), 23);
    Engine engine(model, std::move(chosen), options, nullptr);
    for (int round = 0; round < 2; ++round) {
      for (const Update& update : run(engine, requests)) {
        EXPECT_EQ(update.error, ErrorCode::engine_unavailable);
        EXPECT_THAT(update.error_message, HasSubstr(rank == 0 ? "fell off" : "Rank 2 failed: The GPU fell off"));
      }
    }
    EXPECT_THAT(engine.stats().fault, HasSubstr("fell off"));
  }
}

TEST_F(SeveralRanks, AnAbortReachesAnIdleEngine) {
  Engine engine(model, choose_devices(options), options, nullptr);
  engine.abort("A node has gone.");
  EXPECT_THAT(run(engine, {requests[0]})[0].error_message, HasSubstr("A node has gone."));
}

}  // namespace
}  // namespace tailrace
