#include "engine/scheduler/prefix_index.h"

#include <utility>

namespace tailrace {

std::string page_key(PrefixId before, std::span<const std::int32_t> tokens, std::string_view context) {
  std::string key;
  key.reserve(sizeof before + tokens.size_bytes() + context.size());
  append_bytes(key, before);
  key.append(reinterpret_cast<const char*>(tokens.data()), tokens.size_bytes());
  key.append(context);
  return key;
}

std::optional<PrefixIndex::Entry> PrefixIndex::find(const std::string& key) const {
  const auto found = entries_.find(key);
  if (found == entries_.end()) return std::nullopt;
  return found->second;
}

PrefixId PrefixIndex::insert(std::string key, std::int32_t page, PrefixId prefix) {
  if (prefix == kEmptyPrefix) prefix = ++last_prefix_;
  keys_[page] = &entries_.emplace(std::move(key), Entry{page, prefix}).first->first;
  return prefix;
}

void PrefixIndex::move(std::int32_t from, std::int32_t to) {
  keys_[to] = std::exchange(keys_[from], nullptr);
  entries_.at(*keys_[to]).page = to;
}

void PrefixIndex::erase(std::int32_t page) { entries_.erase(entries_.find(*std::exchange(keys_[page], nullptr))); }

}  // namespace tailrace
