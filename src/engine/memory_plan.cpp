#include "engine/memory_plan.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <iomanip>
#include <limits>
#include <map>
#include <vector>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/text.h"
#include "device/batch.h"
#include "engine/host_plan.h"
#include "engine/speculation/settings.h"

namespace tailrace {
namespace {

// Idle pages on a CPU keep memory from other programs, so they take this share of the free memory at most.
constexpr double kCpuIdleShare = 0.125;
// Keeps the pool's tokens within 32 bits.
constexpr double kMaxPages = 1 << 24;
// The rows of encoded tiles that are kept.
constexpr int kTileCacheRows = 1 << 15;
// Above 4KHD's largest budget, 55.
constexpr int kPictureArea = 64;
// Images take this share, at most, of the memory that a model of text alone would leave.
constexpr double kImageShare = 0.25;

// Recurrent states take this share, at most, of the memory for the cache.
constexpr double kStateShare = 0.5;
// Beside each sequence's own state, there is room for a snapshot of each, and for this many more.
constexpr int kSpareSnapshots = 32;

int default_batch_size(const MemoryFacts& facts) {
  return static_cast<double>(facts.free_bytes) < 40e9 ? std::min(facts.traits.sequences, 256) : facts.traits.sequences;
}

/// The figures of a plan in the making. Doubles hold any byte count exactly, and cannot wrap.
struct Budget {
  const MemoryFacts& facts;
  double step_bytes = 0;
  double states_bytes = 0;

  double free_bytes() const { return static_cast<double>(facts.free_bytes); }
  double weight_bytes() const { return static_cast<double>(facts.weight_bytes); }
  double page_bytes() const { return static_cast<double>(facts.page_bytes); }
  double left() const { return free_bytes() - weight_bytes() - step_bytes - states_bytes; }
  double pages_left() const { return std::floor(left() / page_bytes()); }

  std::string summary() const {
    return concat(
        facts.device, " has ", describe_bytes(free_bytes()), " free; the weights take ", describe_bytes(weight_bytes()),
        facts.drafter_bytes == 0
            ? ""
            : concat(" (the drafter's ", describe_bytes(static_cast<double>(facts.drafter_bytes)), " included)"),
        " and a step's buffers ", describe_bytes(step_bytes),
        states_bytes == 0 ? "" : concat(", with ", describe_bytes(states_bytes), " more for recurrent states"));
  }
};

TileLimits tile_limits(const MemoryFacts& facts, int batch, int slots) {
  if (facts.tower_tokens == 0) return {};
  batch = std::min(batch, slots);
  const ImageLayout& layout = facts.images;
  return {slots, layout.tile_rows(), batch, layout.whole ? batch : layout.stitched ? kPictureArea : 0};
}

/// Halves the counts of tiles that the options leave open until they fit their share.
TileLimits plan_tiles(const MemoryFacts& facts, const EngineOptions& options, SchedulerLimits limits) {
  if (facts.tower_tokens == 0) return {};
  const Budget text{facts, static_cast<double>(facts.step_bytes(limits))};
  int batch = std::max(facts.traits.tower_rows / facts.tower_tokens, 1);
  if (facts.images.whole) batch = std::min(std::max(batch, facts.images.most_tiles), limits.session_len);
  int slots = std::max(kTileCacheRows / facts.images.tile_rows(), batch);
  for (;; slots = ceil_div(slots, 2)) {
    limits.tiles =
        tile_limits(facts, options.max_tile_batch > 0 ? options.max_tile_batch : batch,
                    options.tile_cache_size > 0 ? options.tile_cache_size : std::max(slots, options.max_tile_batch));
    const double bytes = static_cast<double>(facts.step_bytes(limits)) - text.step_bytes;
    if (bytes <= kImageShare * text.left() || slots == 1) return limits.tiles;
    // A smaller cache costs only time, but a smaller batch shrinks whole pictures.
    batch = facts.images.whole ? std::min(batch, ceil_div(slots, 2)) : ceil_div(batch, 2);
  }
}

/// Every running sequence needs a state, so fewer may run than were asked for.
void plan_states(Budget& budget, const EngineOptions& options, SchedulerLimits& limits) {
  if (!budget.facts.state_bytes) return;
  const auto each = static_cast<double>(budget.facts.state_bytes(limits.max_drafts));
  const double setting = options.cache_max_entry_count;
  const double room =
      kStateShare * (setting < 1 ? setting * budget.left() : budget.left() - setting * budget.page_bytes());
  const int wanted = limits.prefix_caching ? 2 * limits.sequences + kSpareSnapshots : limits.sequences;
  const auto count = [&](double bytes) {
    return static_cast<int>(std::clamp<double>(bytes / std::max(each, 1.0), 1, wanted));
  };
  limits.states = count(room);
  limits.max_idle_states = count(budget.facts.traits.shares_memory ? kCpuIdleShare * budget.free_bytes() : room);
  limits.sequences = std::min(limits.sequences, limits.states);
  budget.states_bytes = each * limits.states;
}

void check_model_fits(const Budget& budget, const SchedulerLimits& limits) {
  if (budget.pages_left() >= 1) return;
  const SchedulerLimits least{.sequences = 1,
                              .prompt_rows = 1,
                              .tiles = tile_limits(budget.facts, 1, 1),
                              .table_windows = limits.table_windows,
                              .session_len = kPageTokens};
  const Budget smallest{budget.facts, static_cast<double>(budget.facts.step_bytes(least))};
  const std::string fix = smallest.pages_left() >= 1
                              ? concat("Lower max_prefill_token_num (now ", limits.prompt_rows,
                                       ") or max_batch_size (now ", limits.sequences, "), or free some memory.")
                              : concat("Use a smaller or 4-bit (AWQ) checkpoint, or free some memory",
                                       budget.facts.traits.shares_memory ? "." : ", or set the device to cpu.");
  throw OutOfMemoryError(
      concat("The model does not fit: ", budget.summary(), ", which leaves nothing for the KV cache. ", fix));
}

double pool_pages(const Budget& budget, double setting) {
  if (setting < 1) {
    return std::floor(std::max(setting * (budget.left() + budget.states_bytes) - budget.states_bytes, 0.0) /
                      budget.page_bytes());
  }
  if (setting <= budget.pages_left()) return setting;
  throw OutOfMemoryError(concat("cache_max_entry_count asks for ", std::setprecision(12), setting, " pages (",
                                describe_bytes(setting * budget.page_bytes()), "), but ", budget.summary(),
                                ". Lower it to ", budget.pages_left(), " or less, or give a share such as 0.8."));
}

[[noreturn]] void refuse_session(const Budget& budget, const EngineOptions& options, const SchedulerLimits& limits) {
  const int pages = limits.pages;
  const int tokens = options.session_len > 0 ? options.session_len : kPageTokens;
  const int needed = limits.pages_for(tokens);
  const double share = std::ceil(100 * (needed + 0.5) * budget.page_bytes() / (budget.left() + budget.states_bytes) /
                                 (budget.states_bytes > 0 ? 1 - kStateShare : 1)) /
                       100;
  std::string fix = "free some memory";
  if (needed <= budget.pages_left()) {
    const bool as_share = options.cache_max_entry_count < 1 && share < 1;
    fix = concat("raise cache_max_entry_count to ", as_share ? concat(share) : concat(needed));
  }
  if (pages > 0) fix += concat(", or lower session_len to ", limits.session_len, ", or leave it unset");
  throw OutOfMemoryError(concat(options.session_len > 0 ? "A session_len of " : "One page of ", tokens,
                                " tokens needs ", describe_bytes(needed * budget.page_bytes()),
                                " of KV cache, but cache_max_entry_count=", options.cache_max_entry_count, " gives ",
                                describe_bytes(pages * budget.page_bytes()), ": ", budget.summary(), ". To go on, ",
                                fix, "."));
}

int wanted_session(const MemoryFacts& facts, const EngineOptions& options) {
  return options.session_len > 0 ? options.session_len : std::min(facts.context_limit, kMaxSessionLength);
}

std::string session_notice(int session_len, int wanted, const EngineOptions& options) {
  if (session_len == wanted) return "";
  return concat("session_len is ", session_len, ", all that the KV cache holds; the model allows ", wanted,
                ". A larger cache_max_entry_count (now ", options.cache_max_entry_count, ") gives more.");
}

/// Each figure is the smallest of any device's own plan.
MemoryPlan smallest_plan(std::span<const MemoryFacts> devices, const EngineOptions& options,
                         const TakeSmallest& take_smallest) {
  const auto figures_of = [](MemoryPlan& of) {
    return std::array{&of.limits.session_len, &of.limits.sequences,      &of.limits.prompt_rows,
                      &of.limits.pages,       &of.limits.max_idle_pages, &of.limits.tiles.slots,
                      &of.limits.tiles.batch, &of.limits.states,         &of.limits.max_idle_states};
  };
  MemoryPlan plan;
  std::vector<int> smallest(figures_of(plan).size(), std::numeric_limits<int>::max());
  for (const MemoryFacts& facts : devices) {
    plan = plan_memory(facts, options);
    for (std::size_t i = 0; i < smallest.size(); ++i) smallest[i] = std::min(smallest[i], *figures_of(plan)[i]);
  }
  if (take_smallest) take_smallest(smallest);
  for (std::size_t i = 0; i < smallest.size(); ++i) *figures_of(plan)[i] = smallest[i];
  // Another process's figures need not agree with each other.
  plan.limits.session_len = plan.limits.longest_sequence(plan.limits.pages, plan.limits.session_len);
  return plan;
}

}  // namespace

MemoryPlan plan_memory(const MemoryFacts& facts, const EngineOptions& options) {
  const int wanted = wanted_session(facts, options);
  MemoryPlan plan;
  plan.lookup_overrules = options.lookup_overrules;
  SchedulerLimits& limits = plan.limits;
  limits.prefix_caching = options.enable_prefix_caching;
  limits.table_windows = facts.table_windows;
  limits.max_drafts = max_drafts(options);
  limits.reads_next_token = facts.reads_next_token;
  limits.sequences = options.max_batch_size > 0 ? options.max_batch_size : default_batch_size(facts);
  const std::int64_t image_rows = facts.images.rows_seen_together({facts.images.most_tiles, 1});
  limits.prompt_rows = static_cast<int>(std::min<std::int64_t>(
      {options.max_prefill_token_num, std::max<std::int64_t>(facts.traits.prompt_rows, image_rows),
       std::int64_t{limits.sequences} * wanted}));

  // The step's page lists grow with the session, which cannot outgrow the memory.
  const double most_pages = std::floor(kMaxPages / std::max(limits.tables(), limits.history_per_page()));
  const double all_pages = std::floor(static_cast<double>(facts.free_bytes) / static_cast<double>(facts.page_bytes));
  limits.session_len = std::max(limits.longest_sequence(static_cast<int>(std::min(all_pages, most_pages)), wanted), 1);
  limits.tiles = plan_tiles(facts, options, limits);
  Budget budget{facts, static_cast<double>(facts.step_bytes(limits))};
  plan_states(budget, options, limits);
  check_model_fits(budget, limits);

  double pages = std::min(pool_pages(budget, options.cache_max_entry_count), most_pages);
  if (facts.traits.shares_memory && options.cache_max_entry_count < 1) {
    pages = std::min(pages, static_cast<double>(limits.sequences) * ceil_div(wanted, kPageTokens));
  }
  limits.pages = static_cast<int>(pages);
  limits.max_idle_pages = static_cast<int>(
      facts.traits.shares_memory ? std::min(pages, kCpuIdleShare * budget.free_bytes() / budget.page_bytes()) : pages);

  limits.session_len = limits.longest_sequence(limits.pages, wanted);
  if (limits.session_len == wanted) return plan;
  if (options.session_len > 0 || limits.pages == 0) refuse_session(budget, options, limits);
  plan.notice = session_notice(plan.limits.session_len, wanted, options);
  return plan;
}

MemoryFacts on_one_device(std::span<const MemoryFacts> ranks) {
  MemoryFacts all = ranks.front();
  for (const MemoryFacts& rank : ranks.subspan(1)) {
    all.free_bytes = std::min(all.free_bytes, rank.free_bytes);
    all.weight_bytes += rank.weight_bytes;
    all.page_bytes += rank.page_bytes;
    all.step_bytes = [earlier = all.step_bytes, own = rank.step_bytes](const SchedulerLimits& limits) {
      return earlier(limits) + own(limits);
    };
    if (!rank.state_bytes) continue;
    all.state_bytes = [earlier = all.state_bytes, own = rank.state_bytes](int drafts) {
      return earlier(drafts) + own(drafts);
    };
  }
  if (ranks.size() > 1) all.device += concat(", which ", ranks.size(), " ranks share,");
  return all;
}

MemoryPlan plan_memory(std::span<const MemoryFacts> devices, const EngineOptions& options,
                       const TakeSmallest& take_smallest) {
  if (devices.size() == 1 && !take_smallest) return plan_memory(devices.front(), options);
  // The step is agreed first, since each pool is what that step leaves.
  const SchedulerLimits step = smallest_plan(devices, options, take_smallest).limits;
  EngineOptions agreed = options;
  agreed.max_batch_size = step.sequences;
  agreed.max_tile_batch = step.tiles.batch;
  agreed.tile_cache_size = step.tiles.slots;
  MemoryPlan plan = smallest_plan(devices, agreed, take_smallest);
  plan.notice = session_notice(plan.limits.session_len, wanted_session(devices.front(), options), options);
  return plan;
}

MemoryPlan plan_ranks(std::span<const MemoryFacts> ranks, std::span<const int> places, const EngineOptions& options,
                      const TakeSmallest& take_smallest) {
  std::map<int, std::vector<MemoryFacts>> by_place;
  for (std::size_t index = 0; index < ranks.size(); ++index) by_place[places[index]].push_back(ranks[index]);
  std::vector<MemoryFacts> devices;
  devices.reserve(by_place.size());
  for (const auto& [place, sharers] : by_place) devices.push_back(on_one_device(sharers));
  for (MemoryFacts& device : devices) {
    if (device.traits.shares_memory) device.free_bytes -= std::min(device.free_bytes, asked_host_bytes(options));
  }
  MemoryPlan plan = plan_memory(devices, options, take_smallest);
  plan_host_cache(ranks, options, plan.limits);
  return plan;
}

}  // namespace tailrace
