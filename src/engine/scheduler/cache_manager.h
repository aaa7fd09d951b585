#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "engine/scheduler/host_tier.h"
#include "engine/scheduler/limits.h"
#include "engine/scheduler/page_pool.h"
#include "engine/scheduler/state_manager.h"

namespace tailrace {

/// A sequence as the cache sees it. A block is kPageTokens of its tokens.
struct CachedSequence {
  std::vector<std::int32_t> tokens;
  /// By block, from the first: what decides its contents besides tokens. Later blocks have none.
  std::vector<std::string> page_contexts;
  // Until a step's tokens are appended, these two count all its drafts as kept.
  /// Tokens drawn by a plan and not yet appended.
  int pending = 0;
  /// Positions that a plan has computed, or that came from the prefix cache.
  int computed = 0;
  /// Positions to compute in all; the last token drawn is never fed back.
  int final_length = 0;

  // The rest belong to the manager.

  struct Blocks {
    int first = 0;
    int end = 0;
  };
  /// As in `Batch::pages`.
  std::vector<std::int32_t> pages;
  /// By column: the blocks whose pages it holds.
  std::vector<Blocks> held;
  /// The leading blocks that came from the index or were offered to it, and the prefix that they make.
  int indexed_blocks = 0;
  PrefixId prefix = kEmptyPrefix;
  StateManager::Tracked states;
  /// While pages of its prefix are on their way from the host: their load, and the first block that they are for.
  LoadId load = 0;
  int first_loaded = 0;
  /// Of its cached prefix, the tokens that the device alone could not have given.
  int host_tokens = 0;
  /// While it waits: how far its prefix has been looked up, and the prefix there.
  int probed_blocks = 0;
  PrefixId probed_prefix = kEmptyPrefix;

  int length() const { return static_cast<int>(tokens.size()) + pending; }
  int behind() const { return length() - computed; }
  /// What `computed` is if the step under way keeps no draft.
  int surely_computed() const { return computed - std::max(pending - 1, 0); }
};

/// Decides which pages each sequence holds, and finds those of its prefix. It sees only integers.
///
/// A sequence has a page of history for each block, and a page of the KV cache in each page table. A table with a
/// window holds only those that the next step may read. The prefix cache finds history by its tokens, and the other
/// pages by the prefix that their block ends, so a page that has left a window can serve a later request until it is
/// evicted. What the device lacks may come from the host tier.
class CacheManager {
 public:
  /// Counts of pages, which come from two pools.
  struct Demand {
    int history = 0;
    int cache = 0;
  };

  /// Tokens that sequences have started after, by the tier that had them.
  struct Hits {
    std::int64_t device = 0;
    std::int64_t host = 0;
  };

  explicit CacheManager(const SchedulerLimits& limits);
  CacheManager(const CacheManager&) = delete;
  CacheManager& operator=(const CacheManager&) = delete;

  int columns() const { return static_cast<int>(windows_.size()); }
  const PagePool& pool() const { return pool_; }
  StateManager& states() { return states_; }
  HostTier& tier() { return tier_; }
  const HostTier& tier() const { return tier_; }
  const Hits& hits() const { return hits_; }

  // These three are for a sequence that waits, and may take its first `most_cached` tokens from the cache.

  /// A quick guess at whether the device has half of its tokens or more.
  bool is_resident(CachedSequence& sequence, int most_cached) const;
  /// How many leading blocks it shares with a running `leader`, or 0 if that has published all of those.
  int shared_blocks(const CachedSequence& sequence, int most_cached, const CachedSequence& leader) const;
  /// How many of those blocks it should wait for, or 0. The leader will leave a snapshot after them.
  int follow(const CachedSequence& sequence, int most_cached, CachedSequence& leader, int shared);

  /// Adds what a running sequence may yet take: during its prompt, and in a page's worth of steps after it.
  void add_growth(const CachedSequence& sequence, Demand& owed) const;
  /// Starts a sequence after the longest cached prefix within its first `most_cached` tokens, if what is `owed` to
  /// others leaves room for it and its growth. It then reserves, and adds that growth. If it gets a `load`, it
  /// must not run before `loaded`. With `only_to_load`, it starts only in that case.
  bool admit(CachedSequence& sequence, int most_cached, Demand& owed, bool only_to_load);
  void loaded(CachedSequence& sequence);
  /// Takes the pages for the sequence's next step. If that fails, another must release some.
  bool reserve(CachedSequence& sequence);
  /// Takes pages for the sequence's first `tokens`, in the first `column_count` columns, as far as some are to be had.
  bool extend(CachedSequence& sequence, int tokens, int column_count);
  /// Offers its full blocks to the prefix cache, and gives up the pages behind its windows.
  void confirm(CachedSequence& sequence);
  /// Gives up all its pages, so that it must be computed again.
  void release(CachedSequence& sequence);
  /// Takes its tokens' pages out of the prefix cache, whether or not it still holds them.
  void forget(const CachedSequence& sequence);

 private:
  /// The longest prefix from which every table, and any recurrent state, can resume.
  struct Match {
    int blocks = 0;
    /// Those whose tokens are known, whether or not they can be resumed from.
    int known_blocks = 0;
    /// What `blocks` would be without the host tier.
    int resident_blocks = 0;
    /// The first block with a page to load, or `blocks`.
    int first_loaded = 0;
    PrefixId prefix = kEmptyPrefix;
    /// The host's page p is given as ~p.
    std::vector<std::int32_t> pages;
  };

  /// The blocks that can be named, given the tokens that are known.
  int named_blocks(const CachedSequence& sequence) const;
  std::string history_key(const CachedSequence& sequence, int block, PrefixId before) const;
  /// In either tier, with its page as in `Match`.
  std::optional<PrefixIndex::Entry> find(int column, const std::string& key) const;
  Match match(const CachedSequence& sequence, int most_tokens) const;
  /// The first block that a step from `position` on reads.
  int first_needed(int column, int position) const;
  void load_from_host(CachedSequence& sequence, bool loads_state);
  bool hold(CachedSequence& sequence, int column, int blocks);
  int most_held(int column, const CachedSequence& sequence, int computed) const;
  std::int32_t& page(CachedSequence& sequence, int block, int column) const;
  PagePool& pool_of(int column) { return column == 0 ? history_ : pool_; }

  int prompt_rows_;
  bool prefix_caching_;
  /// The tokens that name a block.
  int key_tokens_;
  /// By column.
  std::vector<int> windows_;
  PagePool history_;
  PagePool pool_;
  StateManager states_;
  HostTier tier_;
  Hits hits_;
};

}  // namespace tailrace
