#pragma once

#include <cstdint>
#include <vector>

namespace tailrace {

/// A page of history holds token ids and a learned drafter's keys, and a recurrent state counts as one page.
enum class PoolKind : std::uint8_t { history, cache, states };

struct PageCopy {
  PoolKind pool = PoolKind::cache;
  std::int32_t page = 0;
  std::int32_t host_page = 0;
};

/// The transfers that start ahead of a step. They are numbered from 1 as they start, and end in that order.
struct TransferPlan {
  /// To the host. Unless it is empty, this is the first.
  std::vector<PageCopy> store;
  std::vector<std::vector<PageCopy>> loads;
  /// A store that must end before the step, which overwrites some of its pages. 0: none.
  std::int64_t awaited = 0;

  int count() const { return static_cast<int>(loads.size()) + (store.empty() ? 0 : 1); }
};

}  // namespace tailrace
