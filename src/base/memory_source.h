#pragma once

#include <algorithm>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "base/byte_source.h"
#include "base/stored_tensor.h"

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

inline StoredTensor float_tensor(const std::vector<float>& values) {
  const std::span bytes = std::as_bytes(std::span(values));
  return {.name = "constant",
          .source = std::make_shared<MemorySource>(std::vector(bytes.begin(), bytes.end())),
          .shape = {std::ssize(values)}};
}

/// `count` f32 copies of `value`.
inline StoredTensor filled_tensor(int count, float value) { return float_tensor(std::vector<float>(count, value)); }

}  // namespace tailrace
