#pragma once

#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>

#include "base/byte_source.h"

namespace tailrace {

/// "<file> is damaged: <complaint>. Download it again."
inline CheckpointError damaged(const std::string& file, std::string_view complaint) {
  return CheckpointError(concat(file, " is damaged: ", complaint, ". Download it again."));
}

/// Reads a record's fields in turn, and calls the file damaged if they run out.
class FieldReader {
 public:
  /// `record` is, say, "its pickle". All three must outlive the reader.
  FieldReader(std::string_view bytes, const std::string& file, const char* record)
      : rest_(bytes), file_(file), record_(record) {}

  std::string_view rest() const { return rest_; }

  std::string_view bytes(std::uint64_t count) {
    if (count > rest_.size()) throw damaged(file_, concat(record_, " ends too soon"));
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }

  /// Unsigned and little-endian, of 8 bytes at most.
  std::uint64_t number(std::size_t size) {
    std::uint64_t value = 0;
    std::memcpy(&value, bytes(size).data(), size);
    return value;
  }

 private:
  std::string_view rest_;
  const std::string& file_;
  const char* record_;
};

}  // namespace tailrace
