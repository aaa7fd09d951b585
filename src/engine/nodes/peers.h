#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>

#include "device/communicator.h"

namespace tailrace {

class Cluster;
struct StepInputs;

/// Lowers each figure to the smallest that any process has in that place. Every process calls it alike.
using TakeSmallest = std::function<void(std::span<int> figures)>;

/// The other processes that hold ranks of a model. As it is made, there are none.
struct Peers {
  World world{.ranks = 0};
  TakeSmallest take_smallest = nullptr;
  /// In rank 0's process: called on the step loop's thread with each step, before it runs. What it throws is a fault.
  std::function<void(const StepInputs& step)> send = nullptr;
  /// Likewise, with the masks of a step that has any, before its head runs.
  std::function<void(std::span<const std::uint32_t> masks)> send_masks = nullptr;
  /// Hears of this process's faults, and tells of the others'.
  std::shared_ptr<Cluster> cluster = nullptr;
};

}  // namespace tailrace
