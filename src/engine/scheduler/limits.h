#pragma once

#include <vector>

#include "engine/scheduler/transfer_plan.h"
#include "layers/vision/image_layout.h"

namespace tailrace {

struct SchedulerLimits {
  int sequences = 0;
  /// A step's rows, besides one for each sequence that decodes.
  int prompt_rows = 0;
  // These two count pages as users do: 64 tokens of every layer, which is one of the pool's for each page table.
  int pages = 0;
  int max_idle_pages = 0;
  bool prefix_caching = false;
  TileLimits tiles{};
  /// As in `CacheLayout`.
  std::vector<int> table_windows = {0};
  int session_len = 0;
  /// For one sequence in one step. 0: there is no speculation.
  int max_drafts = 0;
  /// Whether a block's pages depend on the token after it too, as EAGLE's do.
  bool reads_next_token = false;
  /// Recurrent states, for running sequences and snapshots. 0: the model has none.
  int states = 0;
  int max_idle_states = 0;
  /// Those of the host tier, counted as `pages` and `states` are. 0: there is no tier.
  int host_pages = 0;
  int host_states = 0;

  int tables() const { return static_cast<int>(table_windows.size()); }
  int pool_pages() const { return pages * tables(); }
  /// The host tier's pages of that pool.
  int host_count(PoolKind pool) const;
  /// Of token ids, which no window frees.
  int history_pages() const;
  /// How many of those there are for each of `pages`, and how many besides.
  int history_per_page() const;
  int spare_history_pages() const;

  /// The most `pages` that one sequence of so many tokens holds at once.
  int pages_for(int tokens) const;
  /// The longest sequence, up to `wanted` tokens, for which `page_count` are enough.
  int longest_sequence(int page_count, int wanted) const;
};

/// The most blocks that a step's `rows` and the window before them can touch.
int blocks_in_window(int window, int rows);

}  // namespace tailrace
