#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "engine/nodes/peers.h"
#include "engine/options.h"
#include "engine/scheduler/limits.h"

namespace tailrace {

/// The most rows of logits that exist at once.
inline constexpr int kMaxLogitRows = 256;

struct MemoryFacts {
  /// For messages.
  std::string device;
  DeviceTraits traits;
  std::size_t free_bytes = 0;
  std::size_t weight_bytes = 0;
  /// Of 64 tokens in every layer, with their history.
  std::size_t page_bytes = 0;
  int context_limit = 0;
  /// All that the worst step takes: activations, logits, the device's workspace, the step's own buffers and the tiles.
  std::function<std::size_t(const SchedulerLimits& limits)> step_bytes;
  /// The rows of one tile in the tower, or 0 without one.
  int tower_tokens = 0;
  ImageLayout images{};
  /// As in `CacheLayout`.
  std::vector<int> table_windows = {0};
  /// A learned drafter's part of `weight_bytes`.
  std::size_t drafter_bytes = 0;
  /// As in `SchedulerLimits`.
  bool reads_next_token = false;
  /// Of one recurrent state, given `SchedulerLimits::max_drafts`. Null for a model without any.
  std::function<std::size_t(int max_drafts)> state_bytes = nullptr;
  /// What the host tier keeps of `page_bytes`.
  std::size_t host_page_bytes = 0;
};

/// The pages and the recurrent states.
inline std::size_t cache_bytes(const MemoryFacts& facts, const SchedulerLimits& limits) {
  return facts.page_bytes * limits.pages +
         (facts.state_bytes ? facts.state_bytes(limits.max_drafts) * limits.states : 0);
}

struct MemoryPlan {
  SchedulerLimits limits;
  /// A line for the user if the pool shortened the session; otherwise empty.
  std::string notice;
  /// As in `EngineOptions`.
  bool lookup_overrules = true;
};

/// Throws OutOfMemoryError, with the figures and the setting to change, if the options cannot be met.
MemoryPlan plan_memory(const MemoryFacts& facts, const EngineOptions& options);

/// What ranks that share a device take together from its free bytes.
MemoryFacts on_one_device(std::span<const MemoryFacts> ranks);

/// One plan that suits all of `devices`, and those of other processes if `take_smallest` is not null.
MemoryPlan plan_memory(std::span<const MemoryFacts> devices, const EngineOptions& options,
                       const TakeSmallest& take_smallest);

/// The same for ranks, of which those with equal `places` share a device. It plans the host tier too.
MemoryPlan plan_ranks(std::span<const MemoryFacts> ranks, std::span<const int> places, const EngineOptions& options,
                      const TakeSmallest& take_smallest = nullptr);

}  // namespace tailrace
