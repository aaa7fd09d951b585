// This folder needs no CUDA, so that any build can plan for a GPU with the code that sizes a real one.
#pragma once

#include <cstddef>

#include "cuda/sizes/attention_plan.h"
#include "cuda/sizes/delta_net_scratch.h"
#include "cuda/sizes/linear_scratch.h"
#include "cuda/sizes/lora.h"
#include "cuda/sizes/sampler_scratch.h"
#include "cuda/sizes/wide_scratch.h"
#include "device/sizes.h"

namespace tailrace::cuda {

/// All of a GPU's scratch memory.
struct Workspace {
  LinearScratch linear;
  AttentionPlan attention;
  WideScratch wide;
  SamplerScratch sampler;
  LoraScratch lora;
  Arena experts;
  DeltaNetScratch delta_net;
};

class GpuSizes : public virtual DeviceSizes {
 public:
  explicit GpuSizes(const GpuLimits& limits) : limits_(limits) {}

  DeviceTraits traits() const override;
  DType activation_type(DType compute_type) const override { return compute_type; }
  int padded_decode_count(int count) const override;
  std::size_t page_bytes(const AttentionShape& shape) const override { return cache_page_bytes(shape); }
  std::size_t workspace_bytes(const Needs& needs) const override;

 protected:
  Workspace carve_workspace(Arena& arena, const Needs& needs) const;

 private:
  GpuLimits limits_;
};

}  // namespace tailrace::cuda
