#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "base/thread_pool.h"
#include "device/adapters.h"
#include "device/common/arena.h"
#include "device/device.h"

namespace tailrace::cpu {

/// As `WeightList::add_lora`.
std::shared_ptr<const LoraSet> add_lora(const LoraParts& parts, DType compute_type, WeightList& weights);

/// Gathers each adapter's rows and gives them to the device's own `linear`, so it serves every kernel path.
class HostAdapters final : public AdapterOps {
 public:
  HostAdapters(Device& device, ThreadPool& pool) : device_(device), pool_(pool) {}

  static std::size_t scratch_bytes(const Needs& needs);
  void reserve(const Needs& needs);

  void plan(const BatchRow* rows, int count, std::span<const RowSpan> image_runs) override;
  void write_terms(const LoraSet& set, const Rows& input, const Rows& addend, const Rows& up_addend) override;
  void add_terms(const LoraSet& set, const Rows& input, const Rows& residual) override;

 private:
  struct Sums;

  void add_to(const Sums& sums, const LoraSet& set, const Rows& input);

  Device& device_;
  ThreadPool& pool_;
  Buffer memory_;
  Arena scratch_;
  std::vector<std::vector<int>> rows_of_adapter_;
};

}  // namespace tailrace::cpu
