#include "cpu/memory.h"

#include <sys/mman.h>

#include <algorithm>

#include "base/error.h"
#include "base/machine.h"

namespace tailrace::cpu {

Buffer allocate_pages(std::size_t bytes) {
  // The system grants more than it has and later kills the process, so we refuse first. Asking costs a few file reads.
  constexpr std::size_t kWorthChecking = std::size_t{16} << 20U;
  const std::size_t length = std::max<std::size_t>(bytes, 1);
  void* memory = MAP_FAILED;
  if (bytes < kWorthChecking || bytes <= available_memory()) {
    memory = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  }
  if (memory == MAP_FAILED) {
    throw OutOfMemoryError(concat("Cannot allocate ", bytes >> 20U, " MiB of memory, with ", available_memory() >> 20U,
                                  " MiB free. Free some, raise the process's limit, or lower cache_max_entry_count."));
  }
  // Huge pages are committed and reached faster. It is only advice, and may be refused.
  madvise(memory, length, MADV_HUGEPAGE);
  return {static_cast<std::byte*>(memory), [length](std::byte* start) { munmap(start, length); }};
}

}  // namespace tailrace::cpu
