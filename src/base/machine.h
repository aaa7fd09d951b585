#pragma once

#include <cstdint>
#include <string>
#include <vector>

// What Linux lets this process use. `root` is the folder that holds proc/ and sys/.
namespace tailrace {

/// The logical CPUs in this thread's affinity mask.
std::vector<int> allowed_cpus();

/// The physical cores behind `cpus`, or the cgroup's quota rounded down if that is less. At least 1.
int usable_cores(const std::vector<int>& cpus, const std::string& root = "");

/// The bytes that can be taken without swapping or passing a cgroup's limit. Cached files count as free.
std::uint64_t available_memory(const std::string& root = "");

}  // namespace tailrace
