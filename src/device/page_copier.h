#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

namespace tailrace {

class KvCache;

/// Where a pool's pages lie on the device. A page has `parts` parts, `pitch` apart, and in each of those places the
/// pages follow one another.
struct PoolLayout {
  std::byte* memory = nullptr;
  std::size_t part_bytes = 0;
  int parts = 1;
  std::size_t pitch = 0;

  std::size_t page_bytes() const { return part_bytes * parts; }
};

/// `height` rows of `width` bytes, which are a pitch apart on each side.
struct PitchedCopy {
  std::byte* to = nullptr;
  std::size_t to_pitch = 0;
  const std::byte* from = nullptr;
  std::size_t from_pitch = 0;
  std::size_t width = 0;
  int height = 1;
};

/// Copies that run beside a device's ops. It must not outlive its copier.
class Transfer {
 public:
  /// After `failed`, it touches no more memory, and its destinations may hold anything.
  enum class State : std::uint8_t { under_way, done, failed };

  virtual ~Transfer() = default;
  virtual State poll() = 0;
  /// Returns once it is no longer under way.
  virtual void wait() = 0;
};

/// Moves pages between a device and host memory. It is used as its device is, by one thread at a time, and never within
/// `Device::run_graph`. The device's memory must outlive it.
///
/// A transfer starts after the ops and the stores that came before it. Later ops do not wait for it, and neither do
/// later stores for a load.
class PageCopier {
 public:
  /// Of the ranges that `pin` takes, from the start of `host_memory`.
  static constexpr std::size_t kPinAlignment = std::size_t{64} << 10U;

  virtual ~PageCopier() = default;

  /// What later steps read of a page, which leaves out any scratch memory.
  virtual PoolLayout layout_of(const KvCache& cache) const = 0;
  virtual std::byte* host_memory() const = 0;
  /// Readies a range of that memory for fast copies, before its first store. No copy may straddle two ranges.
  virtual void pin(std::span<std::byte> range) = 0;

  /// To the host.
  virtual std::unique_ptr<Transfer> store(std::vector<PitchedCopy> copies) = 0;
  /// To the device.
  virtual std::unique_ptr<Transfer> load(std::vector<PitchedCopy> copies) = 0;
};

}  // namespace tailrace
