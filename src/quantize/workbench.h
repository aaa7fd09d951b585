#pragma once

#include <algorithm>
#include <bit>
#include <functional>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "device/algebra.h"
#include "device/device.h"

namespace tailrace {

/// A panel that owns its memory.
struct OwnedPanel : Panel {
  Buffer memory;
};

template <typename Element>
struct DeviceArray {
  Buffer memory;

  Element* data() const { return reinterpret_cast<Element*>(memory.get()); }
};

/// A device and its algebra, with copies that are done when they return.
class Workbench {
 public:
  /// Buffers up to this size are kept for reuse, a few for each power of two. Allocating waits for a GPU, and would
  /// take much of a small expert's time.
  static constexpr std::size_t kLargestKept = std::size_t{16} << 20U;
  static constexpr std::size_t kKeptOfEachSize = 8;
  static constexpr std::size_t kMostKeptBytes = 2 * kLargestKept * kKeptOfEachSize;

  /// `poll` is called before each GEMM, and what it throws is passed on.
  Workbench(Device& device, std::function<void()> poll)
      : device_(device), algebra_(device.create_algebra()), fence_(device.create_fence()), poll_(std::move(poll)) {}

  Device& device() { return device_; }
  void poll() {
    if (poll_) poll_();
  }

  void run(const ColumnJob& job) { algebra_->run(job); }
  void add_gemm(const PanelGemm& gemm) {
    poll();
    algebra_->add_gemm(gemm);
  }

  template <typename Element>
  DeviceArray<Element> array(std::size_t count) {
    return {allocate(std::max<std::size_t>(count, 1) * sizeof(Element))};
  }

  /// With undefined contents.
  OwnedPanel panel(int rows, int columns) {
    const auto values = array<float>(static_cast<std::size_t>(rows) * columns);
    return {{values.data(), rows, columns, columns}, values.memory};
  }

  OwnedPanel zeros(int rows, int columns) {
    OwnedPanel result = panel(rows, columns);
    run(Clear{result});
    return result;
  }

  template <typename Element>
  DeviceArray<Element> upload(const std::vector<Element>& elements) {
    auto copy = array<Element>(elements.size());
    device_.upload(copy.data(), elements.data(), elements.size() * sizeof(Element));
    finish();
    return copy;
  }

  template <typename Element>
  std::vector<Element> download(const Element* elements, std::size_t count) {
    std::vector<Element> copy(count);
    device_.download(copy.data(), elements, count * sizeof(Element));
    finish();
    return copy;
  }

  /// Row after row.
  std::vector<float> read(const Panel& from) {
    const OwnedPanel packed = panel(from.rows, from.columns);
    run(Gather{from, packed});
    return download(packed.data, static_cast<std::size_t>(from.rows) * from.columns);
  }

  void write(const std::vector<float>& values, const Panel& to) {
    const auto packed = upload(values);
    run(Gather{{packed.data(), to.rows, to.columns, to.columns}, to});
    finish();
  }

  /// Waits for all work. Memory that work uses may be freed only after this.
  void finish() {
    fence_->record();
    fence_->wait();
  }

 private:
  Buffer allocate(std::size_t bytes) {
    if (bytes > kLargestKept) return device_.allocate(bytes);
    const std::size_t size = std::bit_ceil(bytes);
    std::vector<Buffer>& kept = kept_[size];
    const auto idle = std::ranges::find_if(kept, [](const Buffer& buffer) { return buffer.use_count() == 1; });
    if (idle != kept.end()) return *idle;
    if (kept.size() == kKeptOfEachSize) kept.erase(kept.begin());
    return kept.emplace_back(device_.allocate(size));
  }

  Device& device_;
  std::unique_ptr<Algebra> algebra_;
  std::unique_ptr<Fence> fence_;
  std::function<void()> poll_;
  std::map<std::size_t, std::vector<Buffer>> kept_;
};

}  // namespace tailrace
