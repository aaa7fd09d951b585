#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

namespace tailrace {

/// One load of an adapter. Its slot stays taken while a request holds it.
struct LoadedAdapter {
  std::string name;
  /// Among `LoraSpec::adapters`.
  int slot = 0;
  /// No other load has it, so none shares its cached pages.
  std::int64_t number = 0;
};

/// The adapters that new requests may name. Safe to use from many threads.
class AdapterTable {
 public:
  /// Null for an empty name. Throws InvalidArgumentError for an unknown one.
  std::shared_ptr<const LoadedAdapter> find(const std::string& name) const;
  std::vector<std::string> names() const;
  /// Whether it is listed, or a request holds it.
  bool is_taken(int slot) const;

  /// In place of any of that name.
  void add(const std::string& name, int slot);
  /// Throws as `find` does.
  void remove(const std::string& name);

 private:
  mutable std::mutex mutex_;
  std::vector<std::shared_ptr<const LoadedAdapter>> listed_;
  std::vector<std::weak_ptr<const LoadedAdapter>> slots_;
  std::int64_t loads_ = 0;
};

}  // namespace tailrace
