#pragma once

#include <array>
#include <memory>
#include <span>

#include "cuda/gpu_queue.h"
#include "cuda/sizes/attention_plan.h"

namespace tailrace::cuda {

/// The `plan_shared_keys` op.
class SharedKeysUpload {
 public:
  explicit SharedKeysUpload(GpuQueue& queue) : queue_(queue) {}

  /// The queue is idle.
  void use_scratch(const AttentionPlan& scratch);
  int plan(const Batch& batch, const AttentionShape& shape, std::span<const PagedLayer> layers);

 private:
  struct Staging {
    Buffer memory;
    /// Null until it is first used.
    std::unique_ptr<Fence> copied;
  };

  GpuQueue& queue_;
  AttentionPlan scratch_;
  /// One more than the steps in flight, so that no fence need be waited for.
  std::array<Staging, 3> stagings_;
  std::size_t uploads_ = 0;
};

}  // namespace tailrace::cuda
