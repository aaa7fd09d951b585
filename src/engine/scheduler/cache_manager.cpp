#include "engine/scheduler/cache_manager.h"

#include <algorithm>
#include <span>
#include <string_view>
#include <utility>

#include "device/attention.h"
#include "device/batch.h"

namespace tailrace {
namespace {

int blocks_for(int tokens) { return ceil_div(tokens, kPageTokens); }

std::string cache_key(PrefixId prefix, int column) {
  std::string key;
  append_bytes(key, prefix);
  append_bytes(key, column);
  return key;
}

PoolKind kind_of(int column) { return column == 0 ? PoolKind::history : PoolKind::cache; }

std::span<const std::int32_t> tokens_of(const CachedSequence& sequence, int block, int count) {
  return std::span(sequence.tokens).subspan(static_cast<std::size_t>(block) * kPageTokens, count);
}

std::string_view context_of(const CachedSequence& sequence, int block) {
  return block < std::ssize(sequence.page_contexts) ? sequence.page_contexts[block] : std::string_view();
}

int& count_for(CacheManager::Demand& demand, int column) { return column == 0 ? demand.history : demand.cache; }

}  // namespace

CacheManager::CacheManager(const SchedulerLimits& limits)
    : prompt_rows_(limits.prompt_rows),
      prefix_caching_(limits.prefix_caching),
      key_tokens_(kPageTokens + (limits.reads_next_token ? 1 : 0)),
      windows_(limits.table_windows),
      history_(limits.history_pages(), limits.history_pages()),
      pool_(limits.pool_pages(), limits.max_idle_pages * limits.tables()),
      states_(limits),
      tier_(limits, {&history_, &pool_, &states_.pool()}) {
  windows_.insert(windows_.begin(), 0);
}

int CacheManager::first_needed(int column, int position) const {
  return window_start(windows_[column], position) / kPageTokens;
}

int CacheManager::most_held(int column, const CachedSequence& sequence, int computed) const {
  const int blocks = std::min(blocks_for(sequence.final_length), blocks_for(sequence.length()) + 1);
  if (windows_[column] == 0) return blocks;
  const int rows = std::clamp(sequence.length() - computed, 1, prompt_rows_);
  return std::min(blocks - first_needed(column, computed), blocks_in_window(windows_[column], rows));
}

std::int32_t& CacheManager::page(CachedSequence& sequence, int block, int column) const {
  return sequence.pages[static_cast<std::size_t>(block) * columns() + column];
}

void CacheManager::add_growth(const CachedSequence& sequence, Demand& owed) const {
  for (int column = 0; column < columns(); ++column) {
    const auto [first, end] = sequence.held[column];
    count_for(owed, column) += std::max(most_held(column, sequence, sequence.computed) - (end - first), 0);
  }
}

int CacheManager::named_blocks(const CachedSequence& sequence) const {
  return (static_cast<int>(sequence.tokens.size()) + kPageTokens - key_tokens_) / kPageTokens;
}

std::string CacheManager::history_key(const CachedSequence& sequence, int block, PrefixId before) const {
  return page_key(before, tokens_of(sequence, block, key_tokens_), context_of(sequence, block));
}

std::optional<PrefixIndex::Entry> CacheManager::find(int column, const std::string& key) const {
  auto hit = (column == 0 ? history_ : pool_).find(key);
  if (hit) return hit;
  hit = tier_.find(kind_of(column), key);
  if (hit) hit->page = ~hit->page;
  return hit;
}

CacheManager::Match CacheManager::match(const CachedSequence& sequence, int most_tokens) const {
  Match best;
  // By column: where the latest unbroken run of cached blocks starts, in either tier and on the device.
  std::vector<int> run_starts(columns());
  std::vector<int> resident_starts(columns());
  PrefixId prefix = kEmptyPrefix;
  for (int block = 0; prefix_caching_ && block < std::min(most_tokens / kPageTokens, named_blocks(sequence)); ++block) {
    const auto history = find(0, history_key(sequence, block, prefix));
    if (!history) break;
    prefix = history->prefix;
    best.known_blocks = block + 1;
    bool is_resident = states_.has_snapshot(prefix);
    bool resumes = is_resident || tier_.find(PoolKind::states, snapshot_key(prefix));
    for (int column = 0; column < columns(); ++column) {
      const auto hit = column == 0 ? history : find(column, cache_key(prefix, column));
      best.pages.push_back(hit ? hit->page : 0);
      if (!hit) run_starts[column] = block + 1;
      if (!hit || hit->page < 0) resident_starts[column] = block + 1;
      const int first = first_needed(column, (block + 1) * kPageTokens);
      resumes = resumes && run_starts[column] <= first;
      is_resident = is_resident && resident_starts[column] <= first;
    }
    if (is_resident) best.resident_blocks = block + 1;
    if (!resumes) continue;
    best.blocks = block + 1;
    best.prefix = prefix;
  }
  best.pages.resize(static_cast<std::size_t>(best.blocks) * columns());
  for (int column = 1; column < columns(); ++column) {
    const int first = first_needed(column, best.blocks * kPageTokens);
    for (int block = 0; block < first; ++block) best.pages[block * columns() + column] = 0;
  }
  const auto on_host = std::ranges::find_if(best.pages, [](std::int32_t entry) { return entry < 0; });
  best.first_loaded = static_cast<int>(on_host - best.pages.begin()) / columns();
  return best;
}

// A prefix is evicted from its end, so one block tells of those before it.
bool CacheManager::is_resident(CachedSequence& sequence, int most_cached) const {
  const int blocks = sequence.length() / kPageTokens / 2;
  if (!prefix_caching_ || blocks == 0 || blocks * kPageTokens > most_cached) return false;
  for (int& block = sequence.probed_blocks; block < blocks; ++block) {
    const auto history = find(0, history_key(sequence, block, sequence.probed_prefix));
    if (!history) return false;
    sequence.probed_prefix = history->prefix;
  }
  // Tables are in the order of their windows. One without a window keeps its pages longest, and else the widest does.
  const int column = windows_[1] == 0 ? 1 : columns() - 1;
  return pool_.find(cache_key(sequence.probed_prefix, column)).has_value();
}

int CacheManager::shared_blocks(const CachedSequence& sequence, int most_cached, const CachedSequence& leader) const {
  const int most = std::min({most_cached / kPageTokens, named_blocks(sequence), named_blocks(leader)});
  const auto agree = [&](int block) {
    return context_of(sequence, block) == context_of(leader, block) &&
           std::ranges::equal(tokens_of(sequence, block, key_tokens_), tokens_of(leader, block, key_tokens_));
  };
  // This one block rules out most leaders.
  const int missing = leader.load != 0 ? leader.first_loaded : leader.indexed_blocks;
  if (!prefix_caching_ || missing >= most || !agree(missing)) return 0;
  int blocks = 0;
  while (blocks < most && agree(blocks)) ++blocks;
  return blocks > missing ? blocks : 0;
}

int CacheManager::follow(const CachedSequence& sequence, int most_cached, CachedSequence& leader, int shared) {
  const Match found = match(sequence, most_cached);
  if (const int cached = std::max(found.blocks, leader.indexed_blocks); shared > cached) {
    const int promised = states_.promise(leader.states, shared * kPageTokens) / kPageTokens;
    if (promised > cached) return promised;
  }
  const int loading = leader.load != 0 ? std::min(shared, leader.indexed_blocks) : 0;
  return found.first_loaded < std::min(loading, found.blocks) ? loading : 0;
}

bool CacheManager::admit(CachedSequence& sequence, int most_cached, Demand& owed, bool only_to_load) {
  if (!states_.has_room() || (only_to_load && !tier_.exists())) return false;
  Match found = match(sequence, most_cached);
  const bool loads = found.blocks > found.resident_blocks;
  if (only_to_load && !loads) return false;
  const int computed = found.blocks * kPageTokens;
  Demand wanted = owed;
  for (int column = 0; column < columns(); ++column) {
    count_for(wanted, column) += most_held(column, sequence, computed);
    for (int block = first_needed(column, computed); block < found.blocks; ++block) {
      const std::int32_t hit = found.pages[block * columns() + column];
      if (hit >= 0 && pool_of(column).is_held(hit)) --count_for(wanted, column);
    }
  }
  if (wanted.history > history_.available() || wanted.cache > pool_.available()) return false;

  sequence.pages = std::move(found.pages);
  sequence.indexed_blocks = found.blocks;
  sequence.prefix = found.prefix;
  sequence.computed = computed;
  sequence.first_loaded = found.first_loaded;
  sequence.host_tokens = computed - found.resident_blocks * kPageTokens;
  for (int column = 0; column < columns(); ++column) {
    const CachedSequence::Blocks held{first_needed(column, computed), found.blocks};
    sequence.held.push_back(held);
    for (int block = held.first; block < held.end; ++block) {
      if (const std::int32_t hit = page(sequence, block, column); hit >= 0) pool_of(column).share(hit);
    }
  }
  const bool loads_state = computed > 0 && !states_.has_snapshot(found.prefix);
  tier_.keep(PoolKind::states, snapshot_key(found.prefix));
  states_.admit(sequence.states, found.prefix, found.known_blocks * kPageTokens, sequence.length());
  if (loads) {
    load_from_host(sequence, loads_state);
  } else {
    loaded(sequence);
  }
  reserve(sequence);
  add_growth(sequence, owed);
  return true;
}

void CacheManager::load_from_host(CachedSequence& sequence, bool loads_state) {
  std::vector<PageCopy> copies;
  for (const PoolKind kind : {PoolKind::history, PoolKind::cache}) {
    std::vector<std::int32_t*> entries;
    std::vector<std::int32_t> pages;
    for (int index = 0; index < std::ssize(sequence.pages); ++index) {
      if (sequence.pages[index] >= 0 || kind_of(index % columns()) != kind) continue;
      entries.push_back(&sequence.pages[index]);
      pages.push_back(pool_of(index % columns()).allocate());
    }
    // With both sides in order, neighbours go in one copy.
    std::ranges::sort(entries, {}, [](const std::int32_t* entry) { return ~*entry; });
    std::ranges::sort(pages);
    for (std::size_t index = 0; index < pages.size(); ++index) {
      copies.push_back({kind, pages[index], ~std::exchange(*entries[index], pages[index])});
    }
  }
  if (loads_state) {
    const std::int32_t snapshot = tier_.find(PoolKind::states, snapshot_key(sequence.prefix))->page;
    copies.push_back({PoolKind::states, sequence.states.own, snapshot});
  }
  sequence.load = tier_.load(std::move(copies));
}

void CacheManager::loaded(CachedSequence& sequence) {
  sequence.load = 0;
  hits_.host += sequence.host_tokens;
  hits_.device += sequence.computed - sequence.host_tokens;
}

bool CacheManager::hold(CachedSequence& sequence, int column, int blocks) {
  sequence.pages.resize(std::max(sequence.pages.size(), static_cast<std::size_t>(blocks) * columns()));
  for (int& end = sequence.held[column].end; end < blocks; ++end) {
    if (pool_of(column).available() == 0) return false;
    page(sequence, end, column) = pool_of(column).allocate();
  }
  return true;
}

bool CacheManager::reserve(CachedSequence& sequence) {
  const int blocks = blocks_for(sequence.length());
  const int next_blocks = blocks_for(std::min(sequence.length(), sequence.computed + prompt_rows_));
  for (int column = 0; column < columns(); ++column) {
    if (!hold(sequence, column, windows_[column] == 0 ? blocks : next_blocks)) return false;
  }
  return true;
}

bool CacheManager::extend(CachedSequence& sequence, int tokens, int column_count) {
  for (int column = 0; column < column_count; ++column) {
    if (!hold(sequence, column, blocks_for(tokens))) return false;
  }
  return true;
}

void CacheManager::confirm(CachedSequence& sequence) {
  if (sequence.held.empty()) return;
  states_.settle(sequence.states);
  const int full_blocks = std::min(sequence.computed / kPageTokens, named_blocks(sequence));
  for (int& block = sequence.indexed_blocks; prefix_caching_ && block < full_blocks; ++block) {
    std::string key = history_key(sequence, block, sequence.prefix);
    // Both tiers must have one name for a prefix, or neither could go on from the other's blocks.
    const PrefixId named = tier_.find(PoolKind::history, key).value_or(PrefixIndex::Entry{}).prefix;
    sequence.prefix = history_.publish(page(sequence, block, 0), std::move(key), named);
    tier_.keep(PoolKind::history, page(sequence, block, 0));
    if (states_.publish(sequence.states, (block + 1) * kPageTokens, sequence.prefix)) {
      tier_.keep(PoolKind::states, snapshot_key(sequence.prefix));
    }
    for (int column = 1; column < columns(); ++column) {
      if (block < sequence.held[column].first) continue;
      pool_.publish(page(sequence, block, column), cache_key(sequence.prefix, column));
      tier_.keep(PoolKind::cache, page(sequence, block, column));
    }
  }
  for (int column = 1; column < columns(); ++column) {
    for (int& first = sequence.held[column].first; first < first_needed(column, sequence.surely_computed()); ++first) {
      pool_.release(page(sequence, first, column));
    }
  }
}

void CacheManager::release(CachedSequence& sequence) {
  // Last first: a block is of no use once the one before it is evicted.
  for (int block = static_cast<int>(sequence.pages.size()) / columns() - 1; block >= 0; --block) {
    for (int column = 0; column < columns(); ++column) {
      const auto [first, end] = sequence.held[column];
      if (block < first || block >= end) continue;
      tier_.keep(kind_of(column), page(sequence, block, column));
      pool_of(column).release(page(sequence, block, column));
    }
  }
  states_.release(sequence.states);
  sequence.pages.clear();
  sequence.held.clear();
  sequence.computed = sequence.probed_blocks = 0;
  sequence.probed_prefix = kEmptyPrefix;
  sequence.load = 0;
}

void CacheManager::forget(const CachedSequence& sequence) {
  PrefixId prefix = kEmptyPrefix;
  for (int block = 0; block < named_blocks(sequence); ++block) {
    const auto history = find(0, history_key(sequence, block, prefix));
    if (!history) return;
    prefix = history->prefix;
    tier_.forget(PoolKind::states, snapshot_key(prefix));
    for (int column = 1; column < columns(); ++column) tier_.forget(PoolKind::cache, cache_key(prefix, column));
  }
}

}  // namespace tailrace
