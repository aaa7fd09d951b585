#include "base/read_ahead.h"

#include <gtest/gtest.h>

#include <stdexcept>

#include "base/memory_source.h"

namespace tailrace {
namespace {

TEST(ReadAhead, CountsSharedBytesOnceAndPassesOnAnInterrupt) {
  const MemorySource one(std::vector<std::byte>(40'000'000));
  const MemorySource other(std::vector<std::byte>(100));
  const std::vector<ByteRange> ranges{
      {&one, 30'000'000, 10'000'000}, {&other, 10, 90}, {&one, 5, 34'999'995}, {&one, 7, 1}, {&other, 0, 0}};
  std::uint64_t last = 0;
  read_ahead(ranges, [&](std::uint64_t bytes_read, std::uint64_t bytes_in_all) {
    EXPECT_EQ(bytes_in_all, 39'999'995U + 90U);
    EXPECT_GE(bytes_read, last);
    last = bytes_read;
  });
  EXPECT_EQ(last, 39'999'995U + 90U);
  EXPECT_THROW(read_ahead(ranges, [](std::uint64_t, std::uint64_t) { throw std::range_error("interrupted"); }),
               std::range_error);
}

}  // namespace
}  // namespace tailrace
