#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "base/text.h"

namespace tailrace {

/// Names all the tokens up to the end of some page. Never reused.
using PrefixId = std::uint64_t;
inline constexpr PrefixId kEmptyPrefix = 0;

/// All that decides a page's contents: the prefix before it, its tokens, and `context` for whatever else does.
std::string page_key(PrefixId before, std::span<const std::int32_t> tokens, std::string_view context);

/// Finds full pages by key. Keys are compared whole, so a collision of hashes is never a hit.
class PrefixIndex {
 public:
  struct Entry {
    std::int32_t page = 0;
    /// The prefix that ends with this page.
    PrefixId prefix = kEmptyPrefix;
  };

  explicit PrefixIndex(int pages) : keys_(pages) {}

  std::optional<Entry> find(const std::string& key) const;
  bool contains(std::int32_t page) const { return keys_[page] != nullptr; }
  /// Of a page that it contains.
  const std::string& key_of(std::int32_t page) const { return *keys_[page]; }

  /// Neither the key nor the page may be here already. Unless `prefix` gives its id, the prefix has a new one.
  PrefixId insert(std::string key, std::int32_t page, PrefixId prefix = kEmptyPrefix);
  /// Hands a page's key and prefix to a page that has none.
  void move(std::int32_t from, std::int32_t to);
  void erase(std::int32_t page);

 private:
  std::unordered_map<std::string, Entry> entries_;
  /// By page: its key in `entries_`, or null.
  std::vector<const std::string*> keys_;
  PrefixId last_prefix_ = kEmptyPrefix;
};

}  // namespace tailrace
