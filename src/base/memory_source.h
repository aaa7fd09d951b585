#pragma once

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "base/byte_source.h"

namespace tailrace {

/// Owns its bytes.
class MemorySource final : public ByteSource {
 public:
  explicit MemorySource(std::vector<std::byte> bytes, std::string name = "memory")
      : bytes_(std::move(bytes)), name_(std::move(name)) {}

  const std::string& name() const override { return name_; }
  std::uint64_t size() const override { return bytes_.size(); }
  std::span<const std::byte> map() const override { return bytes_; }

  void read(std::uint64_t offset, std::span<std::byte> destination) const override {
    check_range(offset, destination.size());
    std::copy_n(bytes_.data() + offset, destination.size(), destination.data());
  }

 private:
  std::vector<std::byte> bytes_;
  std::string name_;
};

}  // namespace tailrace
