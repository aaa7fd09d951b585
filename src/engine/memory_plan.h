#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <string>

#include "engine/options.h"
#include "engine/peers.h"
#include "engine/scheduler.h"
#include "layers/image_layout.h"

namespace tailrace {

/// The most rows of logits that exist at once.
inline constexpr int kMaxLogitRows = 256;

struct MemoryFacts {
  /// For messages.
  std::string device;
  /// Its memory is committed on use and shared with other programs, and its steps are slow.
  bool is_cpu = false;
  std::size_t free_bytes = 0;
  std::size_t weight_bytes = 0;
  std::size_t page_bytes = 0;
  int context_limit = 0;
  /// All that the worst step takes: activations, logits, the device's workspace, the step's own buffers and the tiles.
  std::function<std::size_t(const SchedulerLimits& limits, int session_len)> step_bytes;
  /// The rows of one tile in the tower, or 0 without one.
  int tower_tokens = 0;
  ImageLayout images{};
};

struct MemoryPlan {
  SchedulerLimits limits;
  int session_len = 0;
  /// A line for the user if the pool shortened the session; otherwise empty.
  std::string notice;
};

/// Throws OutOfMemoryError, with the figures and the setting to change, if the options cannot be met.
MemoryPlan plan_memory(const MemoryFacts& facts, const EngineOptions& options);

/// What ranks that share a device take together from its free bytes.
MemoryFacts on_one_device(std::span<const MemoryFacts> ranks);

/// One plan that suits all of `devices`, and those of other processes if `take_smallest` is not null.
MemoryPlan plan_memory(std::span<const MemoryFacts> devices, const EngineOptions& options,
                       const TakeSmallest& take_smallest);

/// For messages: "5.21 GB".
std::string describe_bytes(double bytes);

}  // namespace tailrace
