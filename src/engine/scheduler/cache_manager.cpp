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

int& count_for(CacheManager::Demand& demand, int column) { return column == 0 ? demand.history : demand.cache; }

}  // namespace

CacheManager::CacheManager(const SchedulerLimits& limits)
    : prompt_rows_(limits.prompt_rows),
      prefix_caching_(limits.prefix_caching),
      key_tokens_(kPageTokens + (limits.reads_next_token ? 1 : 0)),
      windows_(limits.table_windows),
      history_(limits.history_pages(), limits.history_pages()),
      pool_(limits.pool_pages(), limits.max_idle_pages * limits.tables()),
      states_(limits) {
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
  const auto& contexts = sequence.page_contexts;
  return page_key(before,
                  std::span(sequence.tokens).subspan(static_cast<std::size_t>(block) * kPageTokens, key_tokens_),
                  block < std::ssize(contexts) ? contexts[block] : std::string_view());
}

CacheManager::Match CacheManager::match(const CachedSequence& sequence, int most_tokens) const {
  Match best;
  // By column: where the latest unbroken run of cached blocks starts.
  std::vector<int> run_starts(columns());
  PrefixId prefix = kEmptyPrefix;
  for (int block = 0; prefix_caching_ && block < std::min(most_tokens / kPageTokens, named_blocks(sequence)); ++block) {
    const auto history = history_.find(history_key(sequence, block, prefix));
    if (!history) break;
    prefix = history->prefix;
    best.pages.push_back(history->page);
    best.known_blocks = block + 1;
    bool resumes = states_.has_snapshot(prefix);
    for (int column = 1; column < columns(); ++column) {
      const auto hit = pool_.find(cache_key(prefix, column));
      best.pages.push_back(hit ? hit->page : 0);
      if (!hit) run_starts[column] = block + 1;
      resumes = resumes && run_starts[column] <= first_needed(column, (block + 1) * kPageTokens);
    }
    if (!resumes) continue;
    best.blocks = block + 1;
    best.prefix = prefix;
  }
  best.pages.resize(static_cast<std::size_t>(best.blocks) * columns());
  return best;
}

bool CacheManager::admit(CachedSequence& sequence, int most_cached, Demand& owed) {
  if (!states_.has_room()) return false;
  Match found = match(sequence, most_cached);
  const int computed = found.blocks * kPageTokens;
  Demand wanted = owed;
  for (int column = 0; column < columns(); ++column) {
    count_for(wanted, column) += most_held(column, sequence, computed);
    for (int block = first_needed(column, computed); block < found.blocks; ++block) {
      if (pool_of(column).is_held(found.pages[block * columns() + column])) --count_for(wanted, column);
    }
  }
  if (wanted.history > history_.available() || wanted.cache > pool_.available()) return false;

  sequence.pages = std::move(found.pages);
  sequence.indexed_blocks = found.blocks;
  sequence.prefix = found.prefix;
  sequence.computed = computed;
  states_.admit(sequence.states, found.prefix, found.known_blocks * kPageTokens, sequence.length());
  for (int column = 0; column < columns(); ++column) {
    const CachedSequence::Blocks held{first_needed(column, computed), found.blocks};
    sequence.held.push_back(held);
    for (int block = held.first; block < held.end; ++block) pool_of(column).share(page(sequence, block, column));
  }
  reserve(sequence);
  add_growth(sequence, owed);
  return true;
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
    sequence.prefix = history_.publish(page(sequence, block, 0), history_key(sequence, block, sequence.prefix));
    states_.publish(sequence.states, (block + 1) * kPageTokens, sequence.prefix);
    for (int column = 1; column < columns(); ++column) {
      if (block < sequence.held[column].first) continue;
      pool_.publish(page(sequence, block, column), cache_key(sequence.prefix, column));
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
      if (block >= first && block < end) pool_of(column).release(page(sequence, block, column));
    }
  }
  states_.release(sequence.states);
  sequence.pages.clear();
  sequence.held.clear();
  sequence.computed = 0;
}

void CacheManager::forget(const CachedSequence& sequence) {
  PrefixId prefix = kEmptyPrefix;
  for (int block = 0; block < named_blocks(sequence); ++block) {
    const auto history = history_.find(history_key(sequence, block, prefix));
    if (!history) return;
    prefix = history->prefix;
    states_.forget(prefix);
    for (int column = 1; column < columns(); ++column) {
      if (const auto hit = pool_.find(cache_key(prefix, column))) pool_.withdraw(hit->page);
    }
  }
}

}  // namespace tailrace
