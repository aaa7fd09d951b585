#include "base/machine.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <optional>
#include <set>

#include "base/error.h"

namespace tailrace {
namespace {

/// Nothing if the file is absent or says that there is no limit: "max" or -1.
std::optional<std::int64_t> read_number(const std::string& path, int words_to_skip = 0) {
  std::ifstream file(path);
  std::string skipped;
  for (int word = 0; word < words_to_skip; ++word) file >> skipped;
  std::int64_t number = 0;
  if (file >> number && number >= 0) return number;
  return std::nullopt;
}

std::optional<std::int64_t> read_field(const std::string& path, const std::string& name) {
  std::ifstream file(path);
  std::int64_t number = 0;
  for (std::string word; file >> word;) {
    if (word == name && file >> number) return number;
  }
  return std::nullopt;
}

/// The folders of our cgroup and its ancestors, in version 2 and under version 1's `controller`. In a container some
/// do not exist, because its own cgroup is mounted at the top.
std::vector<std::string> cgroup_folders(const std::string& root, const std::string& controller) {
  std::vector<std::string> folders;
  std::ifstream file(root + "/proc/self/cgroup");
  for (std::string number, controllers, path;
       std::getline(file, number, ':') && std::getline(file, controllers, ':') && std::getline(file, path);) {
    const bool unified = controllers.empty();
    if (!unified && concat(',', controllers, ',').find(concat(',', controller, ',')) == std::string::npos) continue;
    const std::string mount = concat(root, "/sys/fs/cgroup/", unified ? "" : controller);
    for (path += '/'; path.find('/') != std::string::npos;) {
      path.erase(path.rfind('/'));
      folders.push_back(concat(mount, path, '/'));
    }
  }
  return folders;
}

struct MemoryFiles {
  const char* limit;
  const char* usage;
  std::array<const char*, 2> cache_fields;
};

constexpr std::array<MemoryFiles, 2> kMemoryFilesByVersion{{
    {"memory.limit_in_bytes", "memory.usage_in_bytes", {"total_active_file", "total_inactive_file"}},
    {"memory.max", "memory.current", {"active_file", "inactive_file"}},
}};

}  // namespace

std::vector<int> allowed_cpus() {
  // One cpu_set_t holds 1,024 CPUs, and the call fails on a machine with more.
  std::array<cpu_set_t, 8> mask{};
  const bool known = sched_getaffinity(0, sizeof mask, mask.data()) == 0;
  const auto count = static_cast<int>(known ? sizeof mask * 8 : sysconf(_SC_NPROCESSORS_ONLN));
  std::vector<int> cpus;
  for (int cpu = 0; cpu < count; ++cpu) {
    if (!known || CPU_ISSET_S(cpu, sizeof mask, mask.data())) cpus.push_back(cpu);
  }
  return cpus;
}

int usable_cores(const std::vector<int>& cpus, const std::string& root) {
  std::set<std::int64_t> first_siblings;
  for (const int cpu : cpus) {
    const std::string siblings = concat(root, "/sys/devices/system/cpu/cpu", cpu, "/topology/thread_siblings_list");
    first_siblings.insert(read_number(siblings).value_or(cpu));
  }
  auto cores = static_cast<std::int64_t>(first_siblings.size());
  const auto apply_quota = [&](std::optional<std::int64_t> quota, std::optional<std::int64_t> period) {
    if (quota && period > 0) cores = std::min(cores, *quota / *period);
  };
  for (const std::string& folder : cgroup_folders(root, "cpu")) {
    apply_quota(read_number(folder + "cpu.cfs_quota_us"), read_number(folder + "cpu.cfs_period_us"));
    apply_quota(read_number(folder + "cpu.max"), read_number(folder + "cpu.max", 1));
  }
  return static_cast<int>(std::max<std::int64_t>(cores, 1));
}

std::uint64_t available_memory(const std::string& root) {
  const std::optional<std::int64_t> kibibytes = read_field(root + "/proc/meminfo", "MemAvailable:");
  std::int64_t available = kibibytes ? *kibibytes * 1024 : sysconf(_SC_AVPHYS_PAGES) * sysconf(_SC_PAGESIZE);
  for (const std::string& folder : cgroup_folders(root, "memory")) {
    for (const MemoryFiles& files : kMemoryFilesByVersion) {
      const std::optional<std::int64_t> limit = read_number(folder + files.limit);
      if (!limit) continue;
      std::int64_t held = read_number(folder + files.usage).value_or(0);
      for (const char* field : files.cache_fields) held -= read_field(folder + "memory.stat", field).value_or(0);
      available = std::min(available, *limit - std::max<std::int64_t>(held, 0));
    }
  }
  return static_cast<std::uint64_t>(std::max<std::int64_t>(available, 0));
}

}  // namespace tailrace
