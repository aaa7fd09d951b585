#include "engine/memory_plan.h"

#include <gmock/gmock.h>

#include <random>

#include "base/error.h"
#include "base/text.h"
#include "cpu/cpu_device.h"
#include "device/batch.h"
#include "engine/deferred_device.h"

namespace tailrace {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::ThrowsMessage;

/// InternLM2.5-7B in AWQ.
MemoryFacts seven_billion(double free_bytes) {
  return {.device = "NVIDIA L4",
          .traits = gpu_traits(),
          .free_bytes = static_cast<std::size_t>(free_bytes),
          .weight_bytes = 5'200'000'000,
          .page_bytes = 8 << 20,
          .context_limit = 262144,
          .step_bytes = [](const SchedulerLimits& limits) {
            return 300'000'000 + std::size_t{100'000} * (limits.sequences + limits.prompt_rows);
          }};
}

EngineOptions options_with(int session_len, double cache_max_entry_count = 0.8) {
  EngineOptions made;
  made.session_len = session_len;
  made.cache_max_entry_count = cache_max_entry_count;
  return made;
}

template <typename... Parts>
void expect_refusal(const MemoryFacts& facts, const EngineOptions& asked, const Parts&... parts) {
  EXPECT_THAT([&] { plan_memory(facts, asked); }, ThrowsMessage<OutOfMemoryError>(AllOf(HasSubstr(parts)...)));
}

TEST(MemoryPlan, GivesThePoolItsShareOfWhatIsLeft) {
  const MemoryPlan plan = plan_memory(seven_billion(22e9), options_with(32768));
  EXPECT_EQ(plan.limits.pages, 1492);
  EXPECT_EQ(plan.limits.max_idle_pages, 1492);
  EXPECT_EQ(plan.limits.prompt_rows, 8192);
  EXPECT_EQ(plan.limits.session_len, 32768);
  EXPECT_EQ(plan.notice, "");
}

TEST(MemoryPlan, ShortensAnUnsetSessionAndSaysSo) {
  const MemoryPlan plan = plan_memory(seven_billion(22e9), options_with(0));
  EXPECT_EQ(plan.limits.session_len, 1492 * kPageTokens);
  EXPECT_THAT(plan.notice, AllOf(HasSubstr("95488"), HasSubstr("262144"), HasSubstr("cache_max_entry_count")));
  EXPECT_EQ(plan_memory(seven_billion(80e9), options_with(0)).limits.session_len, 262144);
}

TEST(MemoryPlan, RefusesASetSessionWithFixesThatWork) {
  expect_refusal(seven_billion(22e9), options_with(32768, 0.1), "32768", "4.29 GB", "22.00 GB",
                 "cache_max_entry_count to 0.28", "session_len to 11904");
  EXPECT_NO_THROW(plan_memory(seven_billion(22e9), options_with(32768, 0.28)));
  EXPECT_NO_THROW(plan_memory(seven_billion(22e9), options_with(11904, 0.1)));
  expect_refusal(seven_billion(22e9), options_with(200000), "free some memory", "session_len to 95488");
  expect_refusal(seven_billion(22e9), options_with(0, 1e-9), "One page", "cache_max_entry_count to 0.01");
}

TEST(MemoryPlan, LetsWindowsCarryASessionPastThePoolsTokens) {
  MemoryFacts facts = seven_billion(22e9);
  facts.table_windows = {4096};
  const MemoryPlan plan = plan_memory(facts, options_with(0));
  EXPECT_EQ(plan.limits.pages, 1492);
  EXPECT_EQ(plan.limits.session_len, 262144);
  EXPECT_EQ(plan.notice, "");
  // A window and a step's 8,192 rows touch 193 pages. The history is still whole.
  const SchedulerLimits least = plan_memory(facts, options_with(262144, 193)).limits;
  EXPECT_GE(least.history_pages(), 262144 / kPageTokens);
  expect_refusal(facts, options_with(262144, 192), "cache_max_entry_count to 193", "session_len to 12288");

  // Half of the layers have the window, and leave the rest of their pages to the others.
  facts.table_windows = {0, 4096};
  EXPECT_EQ(plan_memory(facts, options_with(0)).limits.session_len, (2 * 1492 - 193) * kPageTokens);
}

TEST(MemoryPlan, RefusesAModelOrAStepTooLarge) {
  expect_refusal(seven_billion(4e9), options_with(0), "NVIDIA L4", "4.00 GB", "5.20 GB", "smaller");
  expect_refusal(seven_billion(6e9), options_with(0), "max_prefill_token_num (now 8192)", "max_batch_size");
  expect_refusal(seven_billion(0), options_with(0), "does not fit", "smaller");
}

TEST(MemoryPlan, TakesACountOfPages) {
  EXPECT_EQ(plan_memory(seven_billion(22e9), options_with(0, 1)).limits.session_len, kPageTokens);
  EXPECT_EQ(plan_memory(seven_billion(22e9), options_with(0, 1866)).limits.pages, 1866);
  expect_refusal(seven_billion(22e9), options_with(0, 1867), "1867 pages", "1866 or less");
}

TEST(MemoryPlan, TakesNoMoreOnACpuThanItsBatchCanUse) {
  MemoryFacts facts = seven_billion(64e9);
  facts.traits = cpu::create_device("", 1)->traits();
  EngineOptions asked = options_with(1000);
  asked.max_batch_size = 3;
  EXPECT_EQ(plan_memory(facts, asked).limits.pages, 3 * 16);
  const SchedulerLimits limits = plan_memory(facts, options_with(32768)).limits;
  EXPECT_LT(limits.max_idle_pages, limits.pages / 4);
}

TEST(MemoryPlan, NeverPromisesMoreThanIsFree) {
  std::mt19937 random(0);
  const DeviceTraits cpu_traits = cpu::create_device("", 1)->traits();
  int accepted = 0;
  for (int trial = 0; trial < 2000; ++trial) {
    MemoryFacts facts = seven_billion(static_cast<double>(random() % 30000) * 1e6);
    if (trial % 2 == 0) facts.traits = cpu_traits;
    const auto size = static_cast<double>(1 + random() % 999);
    const EngineOptions asked =
        options_with(trial % 3 == 0 ? 0 : static_cast<int>(random() % 50000), trial % 5 == 0 ? size : size / 1000);
    try {
      const auto [limits, notice, lookup_overrules] = plan_memory(facts, asked);
      const int session_len = limits.session_len;
      EXPECT_LE(facts.weight_bytes + facts.step_bytes(limits) + limits.pages * facts.page_bytes, facts.free_bytes);
      EXPECT_GT(session_len, 0);
      EXPECT_LE(session_len, limits.pages * kPageTokens);
      EXPECT_TRUE(asked.session_len == 0 || session_len == asked.session_len);
      ++accepted;
    } catch (const OutOfMemoryError& error) {
      EXPECT_THAT(error.what(), HasSubstr(describe_bytes(static_cast<double>(facts.free_bytes))));
    }
  }
  EXPECT_GT(accepted, 500);
}

}  // namespace
}  // namespace tailrace
