#include <gmock/gmock.h>
#include <unistd.h>

#include "base/file.h"
#include "base/file_watch.h"
#include "files.h"

namespace tailrace {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

// To a reader, storage that fails is the same as this: a page that cannot be had.
TEST(MappingGuard, APageThatCannotBeReadGivesZerosAndFailsItsWatchAlone) {
  const test_files::TemporaryFolder folder;
  const auto path = folder.write("weights", std::string(1 << 20, 'x'));
  const FileWatch::Scope outer;
  const File sound(folder.write("sound", "abc"));
  sound.map();
  {
    const FileWatch::Scope scope;
    const File file(path);
    const volatile std::byte* bytes = file.map().data();
    EXPECT_EQ(static_cast<char>(std::byte{bytes[500000]}), 'x');
    std::filesystem::resize_file(path, 10);
    EXPECT_EQ(static_cast<char>(std::byte{bytes[500000]}), 0);
    EXPECT_THAT([] { FileWatch::current()->check(); }, ThrowsMessage<CheckpointError>(HasSubstr(path.string())));
  }
  EXPECT_NO_THROW(FileWatch::current()->check());
}

TEST(MappingGuard, AReadOfAFileThatWasWrittenSinceItsOpeningFails) {
  const test_files::TemporaryFolder folder;
  const auto path = folder.write("weights", "abcd");
  std::filesystem::last_write_time(path, std::filesystem::last_write_time(path) - std::chrono::hours(1));
  const File file(path);
  folder.write("weights", "efgh");
  std::vector<std::byte> bytes(4);
  EXPECT_THAT([&] { file.read(0, bytes); }, ThrowsMessage<CheckpointError>(HasSubstr("was written to")));
}

}  // namespace
}  // namespace tailrace
