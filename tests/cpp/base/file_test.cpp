#include "base/file.h"

#include <limits>

#include "base/memory_source.h"
#include "files.h"

namespace tailrace {
namespace {

using test_files::refusal;
using test_files::TemporaryFolder;
using ::testing::HasSubstr;

std::string read(const ByteSource& source, std::uint64_t offset, std::size_t count) {
  std::string text(count, '?');
  source.read(offset, std::as_writable_bytes(std::span(text)));
  return text;
}

TEST(ByteSource, FilesAndMemoryReadAlike) {
  const TemporaryFolder folder;
  const File file(folder.write("digits", "0123456789"));
  const MemorySource memory({file.map().begin(), file.map().end()});
  for (const ByteSource* source : std::array<const ByteSource*, 2>{&file, &memory}) {
    EXPECT_EQ(source->size(), 10U);
    EXPECT_EQ(read(*source, 3, 7), "3456789");
    EXPECT_EQ(read(*source, 10, 0), "");
    EXPECT_EQ(source->map()[9], std::byte{'9'});
    EXPECT_THAT(refusal([&] { read(*source, 4, 7); }), HasSubstr("7 bytes at byte 4"));
    EXPECT_THAT(refusal([&] { read(*source, std::numeric_limits<std::uint64_t>::max(), 2); }), HasSubstr("has 10"));
  }
}

TEST(File, MapsAnEmptyFile) {
  const TemporaryFolder folder;
  EXPECT_TRUE(File(folder.write("empty", "")).map().empty());
}

TEST(File, SaysWhyItCannotOpen) {
  const TemporaryFolder folder;
  EXPECT_THAT(refusal([&] { File{folder.path() / "absent"}.size(); }), HasSubstr("absent: No such file"));
  EXPECT_THAT(refusal([&] { File{folder.path()}.size(); }), HasSubstr("not a regular file"));
}

TEST(File, NoticesThatItHasShrunk) {
  const TemporaryFolder folder;
  const File file(folder.write("shard", std::string(10000, 'x')));
  std::filesystem::resize_file(folder.path() / "shard", 10);
  EXPECT_THAT(refusal([&] { read(file, 0, 100); }), HasSubstr("now shorter"));
  EXPECT_THAT(refusal([&] { file.map(); }), HasSubstr("now shorter"));
}

}  // namespace
}  // namespace tailrace
