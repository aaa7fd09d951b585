#include "engine/requests/adapter_table.h"

#include <algorithm>

#include "base/error.h"
#include "base/text.h"

namespace tailrace {

std::shared_ptr<const LoadedAdapter> AdapterTable::find(const std::string& name) const {
  if (name.empty()) return nullptr;
  {
    const std::lock_guard lock(mutex_);
    const auto found = std::ranges::find(listed_, name, &LoadedAdapter::name);
    if (found != listed_.end()) return *found;
  }
  const std::vector<std::string> known = names();
  throw InvalidArgumentError(concat("adapter_name is '", name.substr(0, 200), "', but ",
                                    known.empty() ? "no adapters were loaded" : "the adapters are " + join(known),
                                    ". List it in `adapters` when loading the model, or leave adapter_name unset."));
}

std::vector<std::string> AdapterTable::names() const {
  const std::lock_guard lock(mutex_);
  std::vector<std::string> all(listed_.size());
  std::ranges::transform(listed_, all.begin(), &LoadedAdapter::name);
  return all;
}

bool AdapterTable::is_taken(int slot) const {
  const std::lock_guard lock(mutex_);
  return slot < std::ssize(slots_) && !slots_[slot].expired();
}

void AdapterTable::add(const std::string& name, int slot) {
  const std::lock_guard lock(mutex_);
  const auto adapter = std::make_shared<const LoadedAdapter>(LoadedAdapter{name, slot, ++loads_});
  const auto found = std::ranges::find(listed_, name, &LoadedAdapter::name);
  (found != listed_.end() ? *found : listed_.emplace_back()) = adapter;
  slots_.resize(std::max<std::size_t>(slots_.size(), slot + 1));
  slots_[slot] = adapter;
}

void AdapterTable::remove(const std::string& name) {
  const std::shared_ptr<const LoadedAdapter> adapter = find(name);
  const std::lock_guard lock(mutex_);
  std::erase(listed_, adapter);
}

}  // namespace tailrace
