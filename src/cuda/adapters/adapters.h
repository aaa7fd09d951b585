#pragma once

#include <span>
#include <unordered_map>
#include <vector>

#include "cuda/gpu_queue.h"
#include "cuda/linear/linear.h"
#include "cuda/sizes/lora.h"

namespace tailrace::cuda {

class GpuAdapters final : public AdapterOps {
 public:
  GpuAdapters(GpuQueue& queue, Linear& linear) : queue_(queue), linear_(linear) {}

  /// The scratch memory is zero, since the kernels read an unused tile's rows before they know that it is unused.
  void use_scratch(const LoraScratch& scratch, const Needs& needs);

  void plan(const BatchRow* rows, int count, std::span<const RowSpan> image_runs) override;
  void write_terms(const LoraSet& set, const Rows& input, const Rows& addend, const Rows& up_addend) override;
  void add_terms(const LoraSet& set, const Rows& input, const Rows& residual) override;

 private:
  void adapt(const LoraShape& shape, const Rows& input, const Rows& output, const Rows& further_output);
  void clear_other_rows(const Rows& rows);
  void apply(const GpuLoraSet::ImageTerm& term, const Rows& input, const Rows& output);

  GpuQueue& queue_;
  Linear& linear_;
  LoraScratch scratch_;
  /// 0 if the caller gave no adapters.
  int slots_ = 0;
  /// For each set that one of the caller's adapters touches.
  std::unordered_map<const LoraSet*, LoraShape> shapes_;
  std::vector<RowSpan> image_runs_;
};

}  // namespace tailrace::cuda
