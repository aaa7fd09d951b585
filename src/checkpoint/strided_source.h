#pragma once

#include <mutex>
#include <vector>

#include "base/stored_tensor.h"

namespace tailrace {

/// Serves a tensor that is not stored in row-major order as if it were, by gathering what is read.
class StridedSource final : public ByteSource {
 public:
  /// `strides` count elements from `stored.offset`, and must stay within `stored.source`.
  StridedSource(StoredTensor stored, Shape strides) : stored_(std::move(stored)), strides_(std::move(strides)) {}

  const std::string& name() const override { return stored_.source->name(); }
  std::uint64_t size() const override { return stored_.bytes(); }
  void read(std::uint64_t offset, std::span<std::byte> destination) const override;
  /// Keeps a copy.
  std::span<const std::byte> map() const override;

 private:
  std::uint64_t stored_index(std::uint64_t element) const;

  StoredTensor stored_;
  Shape strides_;
  mutable std::mutex copy_mutex_;
  mutable std::vector<std::byte> copy_;
};

}  // namespace tailrace
