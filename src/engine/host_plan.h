#pragma once

#include <cstddef>
#include <span>
#include <string>

#include "engine/memory_plan.h"

// The memory plan of the prefix cache's host tier.
namespace tailrace {

std::size_t asked_host_bytes(const EngineOptions& options);
/// Throws OutOfMemoryError if this machine cannot spare that much.
void check_host_memory(const EngineOptions& options);

/// Fills in the host's counts, once the device's are planned. Throws InvalidArgumentError if no page fits.
void plan_host_cache(std::span<const MemoryFacts> ranks, const EngineOptions& options, SchedulerLimits& limits);
std::size_t host_cache_bytes(std::span<const MemoryFacts> ranks, const SchedulerLimits& limits);
/// A line for the user if the tier is too small to help; otherwise empty.
std::string host_cache_notice(const SchedulerLimits& limits);

}  // namespace tailrace
