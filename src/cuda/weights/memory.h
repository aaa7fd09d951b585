#pragma once

#include <array>

#include "cuda/runtime.h"
#include "device/weight_memory.h"

namespace tailrace::cuda {

/// One allocation of packed weights, whose values are on the GPU, in pinned memory, or nowhere.
class WeightBlock {
 public:
  /// Null unless it is on the GPU.
  const Buffer& memory() const { return on_gpu_; }

  /// Gives it memory on the current GPU. Returns false if that has zeros, as it had no values to bring back.
  bool bring_in(std::size_t bytes);
  void leave(bool keeps_values);

 private:
  Buffer on_gpu_;
  /// Pinning takes far longer than copying, so this stays while the block is on the GPU.
  Buffer on_host_;
  std::size_t bytes_ = 0;
};

class GpuWeightMemory final : public WeightMemory {
 public:
  explicit GpuWeightMemory(int gpu_index) : gpu(gpu_index) {}

  void leave_device(bool keeps_model) override;

  int gpu;
  /// The model's, and LoRA's.
  std::array<std::shared_ptr<WeightBlock>, 2> blocks{std::make_shared<WeightBlock>(), std::make_shared<WeightBlock>()};
};

}  // namespace tailrace::cuda
