#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "device/device.h"
#include "device/page_copier.h"
#include "engine/scheduler/limits.h"

namespace tailrace {

/// How often a thread with nothing else to do sees whether transfers have ended.
inline constexpr std::chrono::microseconds kBetweenTransferPolls(250);

/// A plan's transfers, as all ranks of a process share them.
struct SharedTransfers {
  struct Outcome {
    std::atomic<int> ranks_ended = 0;
    std::atomic<bool> failed = false;
  };

  explicit SharedTransfers(TransferPlan from) : plan(std::move(from)), outcomes(plan.count()) {}

  TransferPlan plan;
  /// One for each transfer, in order.
  std::vector<Outcome> outcomes;
};

/// One rank's part of the host tier: its memory, and the transfers to and from it. The rank's own thread uses it.
class HostCache {
 public:
  /// What the rank holds for each page of a pool: a cache's page, or else so many bytes of `memory`.
  struct Content {
    PoolKind pool = PoolKind::cache;
    std::size_t page_bytes = 0;
    const KvCache* cache = nullptr;
    std::byte* memory = nullptr;
  };

  /// The device and the contents outlive it.
  HostCache(Device& device, const SchedulerLimits& limits, std::span<const Content> contents);

  /// Comes between two steps. It blocks only for the plan's awaited store.
  void start(const std::shared_ptr<SharedTransfers>& transfers);
  /// Reports the transfers that have ended in their outcomes, oldest first. Returns whether any are left.
  bool poll();
  /// For a new `HostTier`, once no transfer is left.
  void restart_count() { ended_ = 0; }

 private:
  /// A content's host memory, in pieces that are pinned on first use. Each is laid out as a small pool of the device.
  struct Region {
    PoolKind pool = PoolKind::cache;
    PoolLayout device;
    int pages = 0;
    int piece_pages = 0;
    std::size_t piece_bytes = 0;
    std::size_t offset = 0;
    std::vector<bool> pinned;
  };

  struct Started {
    std::unique_ptr<Transfer> transfer;
    std::shared_ptr<SharedTransfers::Outcome> outcome;
  };

  std::vector<PitchedCopy> runs_of(std::span<const PageCopy> copies, bool to_host);
  PitchedCopy copy_of(Region& region, const PageCopy& first, int pages, bool to_host);

  std::vector<Region> regions_;
  std::unique_ptr<PageCopier> copier_;
  std::deque<Started> under_way_;
  std::int64_t ended_ = 0;
};

}  // namespace tailrace
