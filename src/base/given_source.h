// The bytes of tensors that a caller gives to a loaded model, and of those that it does not give.
#pragma once

#include <algorithm>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "base/byte_source.h"

namespace tailrace {

/// Memory that a caller lends until its call returns.
class LentSource final : public ByteSource {
 public:
  /// Copies from a GPU to the host.
  using Download = void (*)(void* to, const void* from, std::size_t bytes);

  /// `download` is null for the host's memory.
  LentSource(std::string name, const void* data, std::uint64_t size, Download download)
      : name_(std::move(name)), data_(static_cast<const std::byte*>(data)), size_(size), download_(download) {}

  const std::string& name() const override { return name_; }
  std::uint64_t size() const override { return size_; }
  /// Null if they are in the host's memory.
  const std::byte* gpu_bytes() const { return download_ != nullptr ? data_ : nullptr; }

  void read(std::uint64_t offset, std::span<std::byte> destination) const override {
    check_range(offset, destination.size());
    if (download_ != nullptr) return download_(destination.data(), data_ + offset, destination.size());
    std::copy_n(data_ + offset, destination.size(), destination.data());
  }

  std::span<const std::byte> map() const override {
    if (download_ == nullptr) return {data_, size_};
    std::call_once(downloaded_, [this] {
      copy_.resize(size_);
      read(0, copy_);
    });
    return copy_;
  }

 private:
  std::string name_;
  const std::byte* data_;
  std::uint64_t size_;
  Download download_;
  mutable std::once_flag downloaded_;
  mutable std::vector<std::byte> copy_;
};

/// What reading an `AbsentSource` throws, through any sources that are made from it.
class AbsentBytesError : public CheckpointError {
 public:
  using CheckpointError::CheckpointError;
};

/// Stands for a tensor whose values are on a GPU already, or nowhere. A GPU's loader leaves their place as it is.
class AbsentSource final : public ByteSource {
 public:
  AbsentSource(std::string name, std::uint64_t size) : name_(std::move(name)), size_(size) {}

  const std::string& name() const override { return name_; }
  std::uint64_t size() const override { return size_; }
  void read(std::uint64_t /*offset*/, std::span<std::byte> /*destination*/) const override { map(); }
  std::span<const std::byte> map() const override {
    throw AbsentBytesError(concat("This update needs the tensor `", name_, "` too. Give them in one call."));
  }

 private:
  std::string name_;
  std::uint64_t size_;
};

}  // namespace tailrace
