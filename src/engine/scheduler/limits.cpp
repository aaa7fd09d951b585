#include "engine/scheduler/limits.h"

#include <algorithm>
#include <cstdint>

#include "device/batch.h"

namespace tailrace {

int blocks_in_window(int window, int rows) { return ceil_div(window + rows - 2, kPageTokens) + 1; }

int SchedulerLimits::history_per_page() const {
  // With windows alone, sequences may be many times as long as their pages.
  constexpr int kLengthsOverWindows = 16;
  const auto full_tables = static_cast<int>(std::ranges::count(table_windows, 0));
  return full_tables == 0 ? kLengthsOverWindows : ceil_div(tables(), full_tables);
}

// With windows, one session may be longer than all the pages together.
int SchedulerLimits::spare_history_pages() const {
  return std::ranges::max(table_windows) == 0 ? 0 : ceil_div(session_len, kPageTokens);
}

int SchedulerLimits::history_pages() const { return pages * history_per_page() + spare_history_pages(); }

int SchedulerLimits::host_count(PoolKind pool) const {
  if (pool == PoolKind::states) return host_states;
  return host_pages * (pool == PoolKind::history ? history_per_page() : tables());
}

int SchedulerLimits::pages_for(int tokens) const {
  const int blocks = ceil_div(tokens, kPageTokens);
  std::int64_t held = 0;
  for (const int window : table_windows) {
    held += window == 0 ? blocks : std::min(blocks, blocks_in_window(window, prompt_rows));
  }
  return static_cast<int>(ceil_div(held, tables()));
}

int SchedulerLimits::longest_sequence(int page_count, int wanted) const {
  if (pages_for(wanted) <= page_count) return wanted;
  int fits = 0;
  for (int too_many = ceil_div(wanted, kPageTokens); fits + 1 < too_many;) {
    const int blocks = (fits + too_many) / 2;
    (pages_for(blocks * kPageTokens) <= page_count ? fits : too_many) = blocks;
  }
  return fits * kPageTokens;
}

}  // namespace tailrace
