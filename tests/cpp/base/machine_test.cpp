#include "base/machine.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "base/error.h"

namespace tailrace {
namespace {

/// A machine of four cores with two threads each and 1,024,000 bytes available.
class Machine : public testing::Test {
 protected:
  Machine() {
    for (const int cpu : all_cpus) {
      write(concat("/sys/devices/system/cpu/cpu", cpu, "/topology/thread_siblings_list"),
            concat(cpu % 4, ',', cpu % 4 + 4));
    }
    write("/proc/meminfo", "MemTotal: 9000 kB\nMemFree: 10 kB\nMemAvailable: 1000 kB");
  }
  ~Machine() override { std::filesystem::remove_all(root); }

  void write(const std::string& path, const std::string& text) const {
    std::filesystem::create_directories(std::filesystem::path(root + path).parent_path());
    std::ofstream(root + path) << text << '\n';
  }

  const std::string root = concat(testing::TempDir(), "tailrace-machine-", getpid());
  const std::vector<int> all_cpus{0, 1, 2, 3, 4, 5, 6, 7};
};

TEST_F(Machine, CountsPhysicalCoresWithinTheAffinity) {
  EXPECT_EQ(usable_cores(all_cpus, root), 4);
  EXPECT_EQ(usable_cores({1, 5, 6}, root), 2);
  EXPECT_EQ(usable_cores({20, 21, 22}, root), 3);
}

TEST_F(Machine, TakesTheTightestAncestorInCgroupVersion2) {
  write("/proc/self/cgroup", "0::/pod/job");
  write("/sys/fs/cgroup/pod/job/cpu.max", "max 100000");
  write("/sys/fs/cgroup/pod/job/memory.max", "max");
  EXPECT_EQ(usable_cores(all_cpus, root), 4);
  EXPECT_EQ(available_memory(root), 1024000);

  write("/sys/fs/cgroup/pod/cpu.max", "250000 100000");
  write("/sys/fs/cgroup/pod/memory.max", "5000");
  write("/sys/fs/cgroup/pod/memory.current", "4000");
  write("/sys/fs/cgroup/pod/memory.stat", "anon 3700\ninactive_file 200\nactive_file 100");
  EXPECT_EQ(usable_cores(all_cpus, root), 2);
  EXPECT_EQ(available_memory(root), 1300);
}

TEST_F(Machine, FindsAContainersLimitsAtTheTopInCgroupVersion1) {
  write("/proc/self/cgroup", "5:cpuset:/other\n4:memory:/docker/1f\n3:cpu,cpuacct:/docker/1f\n0::/");
  write("/sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000");
  write("/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1");
  write("/sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712");
  EXPECT_EQ(usable_cores(all_cpus, root), 4);
  EXPECT_EQ(available_memory(root), 1024000);

  write("/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "50000");
  write("/sys/fs/cgroup/memory/memory.limit_in_bytes", "5000");
  write("/sys/fs/cgroup/memory/memory.usage_in_bytes", "6000");
  EXPECT_EQ(usable_cores(all_cpus, root), 1);
  EXPECT_EQ(available_memory(root), 0);
  write("/sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 1500\ntotal_active_file 500");
  EXPECT_EQ(available_memory(root), 1000);
}

}  // namespace
}  // namespace tailrace
