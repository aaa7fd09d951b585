#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "base/byte_source.h"

namespace tailrace {

struct ZipRange {
  std::uint64_t offset = 0;
  std::uint64_t size = 0;
};

/// The directory of a ZIP or ZIP64 file whose entries are used where they lie.
class ZipArchive {
 public:
  struct Entry {
    std::uint64_t header_offset = 0;
    std::uint64_t size = 0;
    /// Neither compressed nor encrypted.
    bool is_plain = false;
  };

  /// `source` must outlive the archive.
  explicit ZipArchive(const ByteSource& source);

  const std::map<std::string, Entry>& entries() const { return entries_; }
  /// Reads the entry's own header. Throws CheckpointError if it is missing or not plain.
  ZipRange locate(const std::string& name) const;

 private:
  const ByteSource& source_;
  std::uint64_t directory_offset_ = 0;
  std::map<std::string, Entry> entries_;
};

}  // namespace tailrace
