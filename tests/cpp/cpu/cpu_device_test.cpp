#include "cpu/cpu_device.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <fstream>

#include "base/error.h"

namespace tailrace::cpu {
namespace {

TEST(CpuDevice, NamesItsPathAndRefusesAnUnknownOne) {
  EXPECT_EQ(create_device("", 3)->description(), concat("CPU (3 threads, ", kernel_paths().front(), " kernels)"));
  EXPECT_EQ(create_device("plain", 1)->description(), "CPU (1 thread, plain kernels)");
  EXPECT_THROW(create_device("sm80", 1), DeviceError);
}

TEST(CpuDevice, CommitsCacheMemoryOnlyAsItIsUsed) {
  const auto resident_bytes = [] {
    std::size_t pages = 0;
    std::ifstream("/proc/self/statm") >> pages >> pages;
    return pages * sysconf(_SC_PAGESIZE);
  };
  const std::unique_ptr<Device> device = create_device("", 1);
  const AttentionShape shape{.layers = 8, .query_heads = 4, .kv_heads = 4, .head_dim = 64};
  const std::size_t before = resident_bytes();
  const std::unique_ptr<KvCache> cache = device->create_cache(shape, 256);
  EXPECT_LT(resident_bytes(), before + 16 * device->page_bytes(shape));
}

}  // namespace
}  // namespace tailrace::cpu
