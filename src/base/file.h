#pragma once

#include <sys/stat.h>

#include <filesystem>
#include <memory>
#include <mutex>
#include <string>

#include "base/byte_source.h"

namespace tailrace {

class FileWatch;

/// A regular file, open for reading. Every failure is a CheckpointError that names it, a change under `read` included.
/// Its mapped bytes are the concern of the FileWatch in whose scope it was opened.
class File final : public ByteSource {
 public:
  explicit File(const std::filesystem::path& path);
  ~File() override;
  File(const File&) = delete;
  File& operator=(const File&) = delete;

  const std::string& name() const override { return name_; }
  std::uint64_t size() const override { return size_; }
  void read(std::uint64_t offset, std::span<std::byte> destination) const override;
  std::span<const std::byte> map() const override;
  void release(std::uint64_t offset, std::uint64_t bytes) const override;
  std::string identity() const override { return identity_; }

 private:
  std::string name_;
  std::string identity_;
  int descriptor_ = -1;
  std::uint64_t size_ = 0;
  struct stat status_ {};
  /// Null outside any scope.
  std::shared_ptr<FileWatch> watch_;
  mutable std::mutex mapping_mutex_;
  mutable void* mapping_ = nullptr;
};

}  // namespace tailrace
