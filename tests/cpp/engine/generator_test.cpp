#include "tailrace/generator.h"

#include <cstdlib>
#include <iterator>
#include <thread>

#include "engine/tiny_model.h"

namespace tailrace {
namespace {

std::vector<std::int32_t> drain(Stream& stream) {
  std::vector<std::int32_t> tokens;
  while (const auto token = stream.next()) tokens.push_back(*token);
  return tokens;
}

class PublicApi : public testing::Test {
 protected:
  PublicApi() {
    write_tiny_model(folder);
    generator.emplace(folder.path(), LoadOptions{.device = "cpu", .num_threads = 1, .session_len = 1 << 16});
  }

  std::vector<std::int32_t> generate(const std::vector<std::int32_t>& prompt, const GenerationOptions& options) {
    Stream stream = generator->submit(prompt, options);
    return drain(stream);
  }

  test_files::TemporaryFolder folder;
  std::optional<Generator> generator;
};

TEST_F(PublicApi, StreamsToManyThreadsAtOnce) {
  const std::vector<std::int32_t> expected = generate({1, 2, 3}, {.max_new_tokens = 40});
  ASSERT_EQ(expected.size(), 40U);
  std::array<std::jthread, 4> readers;
  for (std::jthread& reader : readers) {
    reader = std::jthread([&] { EXPECT_EQ(generate({1, 2, 3}, {.max_new_tokens = 40}), expected); });
  }
  EXPECT_THAT(generate({1, 2, 3}, {.stop_token_ids = {expected[0]}}), testing::ElementsAre(expected[0]));
}

TEST_F(PublicApi, DrawsNoIdPastTheTokenizersEnd) {
  const GenerationOptions hot{.max_new_tokens = 200, .temperature = 100, .bad_token_ids = {kPoisonedToken}};
  EXPECT_GE(std::ranges::max(generate({1}, hot)), 10);
  generator.emplace(folder.path(), LoadOptions{.device = "cpu", .num_threads = 1, .tokenizer_size = 10});
  EXPECT_EQ(std::ranges::max(generate({1}, hot)), 9);
}

TEST_F(PublicApi, EndsAStreamThatIsCancelledOrOutlivesItsGenerator) {
  EXPECT_EQ(generator->session_len(), 1 << 16);
  generator->submit({1}, {.max_new_tokens = -1});
  Stream cancelled = generator->submit({1}, {.max_new_tokens = -1});
  Stream orphaned = generator->submit({1}, {.max_new_tokens = -1});
  ASSERT_TRUE(cancelled.next());
  cancelled.cancel();
  EXPECT_LT(drain(cancelled).size(), 60000U);
  EXPECT_FALSE(cancelled.next());
  generator.reset();
  EXPECT_LT(drain(orphaned).size(), 60000U);
}

TEST_F(PublicApi, ThrowsTypedErrors) {
  EXPECT_THROW(generate({generator->vocab_size()}, {}), InvalidArgumentError);
  EXPECT_THROW(generate({kPoisonedToken}, {}), Error);
  EXPECT_THROW(Generator(folder.path() / "absent"), CheckpointError);
  EXPECT_THROW(Generator(folder.path(), {.session_len = -1}), InvalidArgumentError);
  EXPECT_THROW(Generator(folder.path(), {.device = "cpu", .session_len = 65, .cache_max_entry_count = 1}),
               OutOfMemoryError);
  EXPECT_EQ(generate({1}, {.max_new_tokens = 2}).size(), 2U);
}

TEST_F(PublicApi, TheExamplePrintsItsTokens) {
  const std::filesystem::path output = folder.path() / "output";
  const std::string command =
      concat("TAILRACE_DEVICE=cpu \"", TAILRACE_EXAMPLE, "\" ", folder.path(), " 1 2 3 >", output);
  ASSERT_EQ(std::system(command.c_str()), 0);
  std::ifstream printed(output);
  const std::vector<std::int32_t> tokens(std::istream_iterator<std::int32_t>(printed), {});
  EXPECT_EQ(tokens, generate({1, 2, 3}, {.max_new_tokens = 16}));
}

}  // namespace
}  // namespace tailrace
