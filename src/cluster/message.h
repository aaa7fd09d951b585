#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "base/error.h"

namespace tailrace {

/// Bytes that pass between nodes, in the machines' own order, which is little-endian.
using Message = std::string;

[[noreturn]] inline void reject_message(std::string_view flaw) {
  throw DeviceError(concat("Another node sent a message that makes no sense (", flaw,
                           "). Check that every node runs the same release of Tailrace, and that nothing else can "
                           "reach dist_init_addr."));
}

/// A number, or a struct of numbers, in which any bytes make some value.
template <typename Value>
concept Plain = std::is_trivially_copyable_v<Value> && !std::is_same_v<Value, bool> && !std::is_pointer_v<Value>;

class MessageWriter {
 public:
  template <Plain Value>
  void field(const Value& value) {
    bytes_.append(reinterpret_cast<const char*>(&value), sizeof value);
  }

  /// A vector, a span or a string.
  template <typename List>
  void list(const List& values) {
    static_assert(Plain<typename List::value_type>);
    field<std::uint64_t>(values.size());
    bytes_.append(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(typename List::value_type));
  }

  Message finish() { return std::move(bytes_); }

 private:
  Message bytes_;
};

/// Reads what a writer wrote, in the same order. It never reads past the end, or allocates more than the message holds.
class MessageReader {
 public:
  explicit MessageReader(std::string_view bytes) : rest_(bytes) {}

  template <Plain Value>
  void field(Value& value) {
    take(&value, sizeof value);
  }

  template <typename List>
  void list(List& values) {
    using Value = typename List::value_type;
    static_assert(Plain<Value>);
    std::uint64_t count = 0;
    field(count);
    if (count > rest_.size() / sizeof(Value)) reject_message("a list is longer than its message");
    values.resize(count);
    take(values.data(), count * sizeof(Value));
  }

  void finish() const {
    if (!rest_.empty()) reject_message("it has bytes to spare");
  }

 private:
  void take(void* destination, std::size_t bytes) {
    if (bytes > rest_.size()) reject_message("it is cut off");
    if (bytes > 0) std::memcpy(destination, rest_.data(), bytes);
    rest_.remove_prefix(bytes);
  }

  std::string_view rest_;
};

/// Another node's words, made fit for a terminal.
inline std::string printable(std::string_view text) {
  constexpr std::size_t kMostLetters = 2000;
  std::string shown(text.substr(0, kMostLetters));
  for (char& letter : shown) {
    if (static_cast<unsigned char>(letter) < ' ') letter = ' ';
  }
  return shown;
}

}  // namespace tailrace
