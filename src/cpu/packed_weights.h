#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/read_ahead.h"
#include "base/thread_pool.h"

namespace tailrace::cpu {

/// Weights that kernels take in a layout of their own, made of blocks of one size.
class Packable {
 public:
  virtual ~Packable() = default;

  virtual int block_count() const = 0;
  virtual std::size_t block_bytes() const = 0;
  std::size_t packed_bytes() const { return block_bytes() * block_count(); }

  /// Names all that the packed bytes depend on. Empty if they come from memory, and so must not be kept on disk.
  virtual std::string recipe() const = 0;
  /// The mapped bytes that packing reads, and nothing does afterwards.
  virtual std::vector<ByteRange> consumed_ranges() const = 0;

  virtual void pack(int first_block, int count, std::byte* destination, ThreadPool& pool) const = 0;
  virtual void adopt(std::shared_ptr<const std::byte> packed) = 0;
};

/// Gives each its packed bytes: from the cache on disk, else packed into that cache, else packed into memory.
/// What `progress` throws is passed on, and leaves no file behind.
void provide_packed(std::span<Packable* const> weights, ThreadPool& pool,
                    const std::function<void(double share_done)>& progress);

}  // namespace tailrace::cpu
