#include "engine/host_plan.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/machine.h"
#include "base/text.h"
#include "device/batch.h"

namespace tailrace {
namespace {

constexpr double kGigabyte = 1e9;
/// Pinned memory cannot be swapped out, so the rest is left for this process and others.
constexpr double kMostPinnedShare = 0.9;
/// A turn of a conversation leaves about as many bytes in its snapshot as in its new pages.
constexpr double kHostStateShare = 0.5;
/// Keeps the tier's tokens within 32 bits.
constexpr double kMaxHostPages = 1 << 24;

/// Of one page and of one state, in all ranks.
struct HostSizes {
  std::size_t page = 0;
  std::size_t state = 0;

  HostSizes(std::span<const MemoryFacts> ranks, int max_drafts) {
    for (const MemoryFacts& rank : ranks) {
      page += rank.host_page_bytes;
      state += rank.state_bytes ? rank.state_bytes(max_drafts) : 0;
    }
  }
};

}  // namespace

std::size_t asked_host_bytes(const EngineOptions& options) {
  return static_cast<std::size_t>(options.host_cache_gb * kGigabyte);
}

void check_host_memory(const EngineOptions& options) {
  if (options.host_cache_gb == 0) return;
  const auto available = static_cast<double>(available_memory());
  const double most = kMostPinnedShare * available / kGigabyte;
  if (options.host_cache_gb <= most) return;
  throw OutOfMemoryError(concat("host_cache_gb is ", options.host_cache_gb, ", but this process can take only ",
                                describe_bytes(available), " more of the host's memory. Lower it to ",
                                std::floor(10 * most) / 10, " or less, or free some memory."));
}

void plan_host_cache(std::span<const MemoryFacts> ranks, const EngineOptions& options, SchedulerLimits& limits) {
  if (options.host_cache_gb == 0) return;
  const HostSizes sizes(ranks, limits.max_drafts);
  const auto page = static_cast<double>(sizes.page);
  const auto state = static_cast<double>(sizes.state);
  const auto bytes = static_cast<double>(asked_host_bytes(options));
  if (bytes < page + state) {
    throw InvalidArgumentError(concat("host_cache_gb is ", options.host_cache_gb, ", but one page",
                                      state > 0 ? " with a recurrent state" : "", " takes ",
                                      describe_bytes(page + state), ". Raise it, or set it to 0."));
  }
  if (state > 0) {
    // A page has one snapshot at most.
    const double states = std::min(kHostStateShare * bytes / state, bytes / (page + state));
    limits.host_states = static_cast<int>(std::clamp(states, 1.0, kMaxHostPages));
  }
  const double most_pages = kMaxHostPages / std::max(limits.tables(), limits.history_per_page());
  limits.host_pages = static_cast<int>(std::min((bytes - state * limits.host_states) / page, most_pages));
}

std::size_t host_cache_bytes(std::span<const MemoryFacts> ranks, const SchedulerLimits& limits) {
  const HostSizes sizes(ranks, limits.max_drafts);
  return sizes.page * limits.host_pages + sizes.state * limits.host_states;
}

std::string host_cache_notice(const SchedulerLimits& limits) {
  if (limits.host_pages == 0 || limits.host_pages > limits.max_idle_pages) return "";
  return concat("The host cache holds ", limits.host_pages * kPageTokens, " tokens, and the KV cache keeps ",
                limits.max_idle_pages * kPageTokens,
                ". It has copies of the same recent pages, so it will seldom help. Raise host_cache_gb.");
}

}  // namespace tailrace
