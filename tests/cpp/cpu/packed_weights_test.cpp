#include "cpu/packed_weights.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <cstring>

#include "files.h"

namespace tailrace::cpu {
namespace {

namespace fs = std::filesystem;

/// 10 MB, in blocks that divide no piece of a file.
class Pattern final : public Packable {
 public:
  explicit Pattern(std::string recipe) : recipe_(std::move(recipe)) {}

  int block_count() const override { return 1000; }
  std::size_t block_bytes() const override { return 10'000; }
  std::string recipe() const override { return recipe_; }
  std::vector<ByteRange> consumed_ranges() const override { return {}; }
  void adopt(std::shared_ptr<const std::byte> packed) override { packed_ = std::move(packed); }
  void pack(int first_block, int count, std::byte* destination, ThreadPool& /*pool*/) const override {
    for (int i = 0; i < count; ++i)
      std::fill_n(destination + i * block_bytes(), block_bytes(), filling(first_block + i));
    was_packed_ = true;
  }

  bool was_packed() const { return was_packed_; }
  bool is_right() const {
    for (int block = 0; block < block_count(); ++block) {
      const std::vector wanted(block_bytes(), filling(block));
      if (std::memcmp(wanted.data(), packed_.get() + block * block_bytes(), block_bytes()) != 0) return false;
    }
    return true;
  }

 private:
  std::byte filling(int block) const { return static_cast<std::byte>(std::hash<std::string>()(recipe_) + block % 251); }

  std::string recipe_;
  std::shared_ptr<const std::byte> packed_;
  mutable bool was_packed_ = false;
};

class PackedWeights : public testing::Test {
 protected:
  void SetUp() override {
    setenv("TAILRACE_CACHE_DIR", cache_.c_str(), 1);
    unsetenv("TAILRACE_CACHE_GB");
  }

  /// Returns whether it had to pack.
  bool load(
      const std::vector<std::string>& recipes, const std::function<void(double)>& progress = [](double) {}) {
    std::vector<Pattern> patterns(recipes.begin(), recipes.end());
    std::vector<Packable*> weights(patterns.size());
    std::ranges::transform(patterns, weights.begin(), [](Pattern& pattern) { return &pattern; });
    provide_packed(weights, pool_, progress);
    EXPECT_TRUE(std::ranges::all_of(patterns, &Pattern::is_right));
    return patterns.front().was_packed();
  }

  std::vector<fs::path> files() const {
    std::error_code absent;
    return {fs::directory_iterator(cache_, absent), {}};
  }

  void age_files(std::chrono::minutes by) const {
    for (const fs::path& file : files()) {
      struct stat status {};
      ::stat(file.c_str(), &status);
      std::array times{status.st_atim, status.st_mtim};
      for (timespec& time : times) time.tv_sec -= std::chrono::seconds(by).count();
      ::utimensat(AT_FDCWD, file.c_str(), times.data(), 0);
    }
  }

  test_files::TemporaryFolder folder_;
  fs::path cache_ = folder_.path() / "cache";
  ThreadPool pool_{2};
};

TEST_F(PackedWeights, ArePackedOnceForEachSetOfRecipes) {
  EXPECT_TRUE(load({"a", "b"}));
  EXPECT_FALSE(load({"a", "b"}));
  EXPECT_TRUE(load({"a", "c"}));
  EXPECT_FALSE(load({"a", "b"}));
  EXPECT_EQ(files().size(), 2U);
}

TEST_F(PackedWeights, FromMemoryNeverReachTheDisk) {
  EXPECT_TRUE(load({"a", ""}));
  EXPECT_FALSE(fs::exists(cache_));
}

TEST_F(PackedWeights, AreRebuiltIfDamaged) {
  load({"a"});
  const fs::path file = files().at(0);
  const auto size = static_cast<std::streamoff>(fs::file_size(file));
  for (const std::streamoff place : {std::streamoff{0}, size / 2, size - 11, size - 5, size - 2}) {
    std::fstream bytes(file, std::ios::in | std::ios::out | std::ios::binary);
    const int old = bytes.seekg(place).get();
    bytes.seekp(place).put(static_cast<char>(old ^ 0x80)).flush();
    EXPECT_TRUE(load({"a"})) << place;
    EXPECT_FALSE(load({"a"})) << place;
  }
  for (const std::streamoff length : {std::streamoff{0}, size - 1, size + 1}) {
    fs::resize_file(file, length);
    EXPECT_TRUE(load({"a"})) << length;
  }
  EXPECT_THAT(files(), testing::ElementsAre(file));
}

TEST_F(PackedWeights, TheLongestUnusedMakeRoom) {
  setenv("TAILRACE_CACHE_GB", "0.025", 1);
  fs::create_directories(cache_);
  const fs::path notes = folder_.write("cache/notes.packed", "not ours");
  const fs::path abandoned = folder_.write("cache/tailrace-0.packed.abcdef.draft", "half");
  for (const char* recipe : {"a", "b", "a", "c"}) {
    age_files(std::chrono::minutes(20));
    load({recipe});
  }
  EXPECT_FALSE(load({"a"}));
  EXPECT_FALSE(load({"c"}));
  EXPECT_THAT(files(), testing::AllOf(testing::SizeIs(3), testing::Contains(notes)));
  EXPECT_FALSE(fs::exists(abandoned));
  // What cannot fit displaces nothing.
  EXPECT_TRUE(load({"a", "b", "c"}));
  EXPECT_FALSE(load({"a"}));
}

TEST_F(PackedWeights, TheBoundMayBeZeroButMustBeASize) {
  setenv("TAILRACE_CACHE_GB", "0", 1);
  EXPECT_TRUE(load({"a"}));
  EXPECT_FALSE(fs::exists(cache_));
  for (const char* bad : {"-1", "20GB", "nan", "1e999", " "}) {
    setenv("TAILRACE_CACHE_GB", bad, 1);
    EXPECT_THAT([&] { load({"a"}); }, testing::ThrowsMessage<InvalidArgumentError>(testing::HasSubstr("CACHE_GB is")));
  }
}

TEST_F(PackedWeights, AFolderThatCannotBeWrittenOnlyCostsTime) {
  folder_.write("cache", "a file is in the way");
  EXPECT_TRUE(load({"a"}));
  EXPECT_TRUE(load({"a"}));
}

TEST_F(PackedWeights, ADiskThatFillsOnlyCostsTime) {
  rlimit before{};
  getrlimit(RLIMIT_FSIZE, &before);
  const rlimit small{12'000'000, before.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  EXPECT_TRUE(load({"a", "b"}, [&](double) { setrlimit(RLIMIT_FSIZE, &small); }));
  std::signal(SIGXFSZ, handler);
  // A limit that is known beforehand raises no signal.
  EXPECT_TRUE(load({"a", "b"}));
  setrlimit(RLIMIT_FSIZE, &before);
  EXPECT_THAT(files(), testing::IsEmpty());
}

TEST_F(PackedWeights, AreNotFoundUntilWholeAndLeaveNothingIfInterrupted) {
  const auto interrupt = [&](double) {
    EXPECT_EQ(files().at(0).extension(), ".draft");
    throw Error("interrupted");
  };
  EXPECT_THROW(load({"a"}, interrupt), Error);
  EXPECT_THAT(files(), testing::IsEmpty());
  // Another load starts and ends in the middle of this one.
  int packs = 0;
  load({"a"}, [&](double) { packs += load({"a"}) ? 1 : 0; });
  EXPECT_EQ(packs, 1);
  EXPECT_EQ(files().size(), 1U);
}

}  // namespace
}  // namespace tailrace::cpu
