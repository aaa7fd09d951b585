#pragma once

#include <cstdint>
#include <list>
#include <optional>
#include <string>
#include <vector>

#include "engine/scheduler/prefix_index.h"

namespace tailrace {

/// Counts who holds each page of the KV cache. A page is held, free, or idle: held by none but still in the index.
class PagePool {
 public:
  PagePool(int pages, int max_idle_pages);

  int pages() const { return static_cast<int>(holders_.size()); }
  int idle() const { return static_cast<int>(idle_.size()); }
  int available() const { return static_cast<int>(free_.size()) + idle(); }
  int in_use() const { return pages() - available(); }
  bool is_held(std::int32_t page) const { return holders_[page] > 0; }

  /// Needs an available page. Takes the one freed last, so that memory committed on use stays small, and otherwise
  /// the one idle longest.
  std::int32_t allocate();
  /// Adds a holder to a page that `find` gave.
  void share(std::int32_t page);
  void release(std::int32_t page);

  std::optional<PrefixIndex::Entry> find(const std::string& key) const { return index_.find(key); }
  const PrefixIndex& index() const { return index_; }
  /// Offers a full, held page for reuse, unless a held one has that key already. Returns the key's prefix, which is
  /// `prefix` if the other tier has named it.
  PrefixId publish(std::int32_t page, std::string key, PrefixId prefix = kEmptyPrefix);
  /// Takes a page that `find` gave out of the index.
  void withdraw(std::int32_t page);

 private:
  void free_idle(std::int32_t page);

  int max_idle_pages_;
  std::vector<int> holders_;
  std::vector<std::int32_t> free_;
  /// Longest idle first.
  std::list<std::int32_t> idle_;
  std::vector<std::list<std::int32_t>::iterator> idle_places_;
  PrefixIndex index_;
};

}  // namespace tailrace
