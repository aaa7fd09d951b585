#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "engine/scheduler/limits.h"
#include "engine/scheduler/page_pool.h"
#include "engine/scheduler/step_plan.h"

namespace tailrace {

/// Never reused. 0 is none.
using LoadId = std::int64_t;

/// The prefix cache's second tier: decides which pages have copies in host memory, under the keys that they have on the
/// device. It sees only integers.
///
/// A page is stored as soon as it is published, so the device can evict it at any time. A load holds its pages on both
/// sides until it ends, and only then publishes them on the device.
class HostTier {
 public:
  struct Counts {
    // These three count pages of the KV cache.
    int pages_cached = 0;
    std::int64_t pages_stored = 0;
    std::int64_t pages_loaded = 0;
    std::int64_t failed_transfers = 0;
  };

  struct EndedLoad {
    LoadId load = 0;
    bool succeeded = false;
  };

  /// `device_pools` is by `PoolKind`, and they outlive the tier.
  HostTier(const SchedulerLimits& limits, const std::array<PagePool*, 3>& device_pools);

  bool exists() const { return side(PoolKind::cache).host.pages() > 0; }
  Counts counts() const;
  /// Of all pools in both tiers.
  int pages_held() const;

  std::optional<PrefixIndex::Entry> find(PoolKind pool, const std::string& key) const;
  /// Makes the key's copy the last to be evicted. If there is none and the device has the page, that is stored.
  void keep(PoolKind pool, const std::string& key);
  /// The same for a page of the device, if it is published.
  void keep(PoolKind pool, std::int32_t page);
  /// Takes the key out of both tiers.
  void forget(PoolKind pool, const std::string& key);
  /// From pages that `find` gave, to held ones. A state is for its sequence alone, and is not published.
  LoadId load(std::vector<PageCopy> copies);

  /// Fills in the transfers of a plan whose chunks are written.
  void plan(StepPlan& step, int columns);
  /// Reports the oldest transfer's end. A store gives no `load`.
  EndedLoad end_transfer(bool succeeded);

 private:
  struct Side {
    PagePool* device;
    PagePool host;
    /// By page of the device and of the host: the number of the last store that read or wrote it.
    std::vector<std::int64_t> read_by;
    std::vector<std::int64_t> written_by;
  };

  struct Started {
    LoadId load = 0;
    std::vector<PageCopy> copies;
  };

  Side& side(PoolKind pool) { return sides_[static_cast<std::size_t>(pool)]; }
  const Side& side(PoolKind pool) const { return sides_[static_cast<std::size_t>(pool)]; }
  std::int64_t next_number() const { return ended_ + std::ssize(under_way_) + 1; }
  std::int64_t last_store_overwritten(const StepPlan& step, int columns) const;
  void drop_store(const Started& store);
  bool end_load(const Started& load, bool succeeded);

  std::vector<Side> sides_;
  // These two are for the next plan.
  std::vector<PageCopy> store_;
  std::vector<Started> loads_;
  std::deque<Started> under_way_;
  std::int64_t ended_ = 0;
  LoadId last_load_ = 0;
  Counts counts_;
};

}  // namespace tailrace
