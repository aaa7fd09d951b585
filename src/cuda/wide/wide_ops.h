#pragma once

#include "cuda/gpu_queue.h"
#include "cuda/wide/kernels.h"

namespace tailrace::cuda {

class GpuWideOps final : public WideOps {
 public:
  explicit GpuWideOps(GpuQueue& queue) : queue_(queue) {}

  void use_scratch(const WideScratch& scratch) { scratch_ = scratch; }

  void attend(const Rows& qkv, const Batch& batch, KvCache& cache, const WideLayer& layer, const Rope& rope,
              const Rows& output) override;
  void attend_latent(const LatentRows& rows, const Batch& batch, KvCache& cache, const LatentLayer& layer,
                     const Rope& rope, const Rows& output) override;
  void write_latents(const Rows& latents, const Batch& batch, KvCache& cache, const LatentLayer& layer,
                     const Rope& rope) override;
  void copy_leading(const Rows& input, const Rows& output) override;

 private:
  WideCall begin_call(const Batch& batch, const KvCache& cache, const WideLayer& layer);
  void attend_cached(const WideCall& call, bool is_invariant);

  GpuQueue& queue_;
  Launcher& launcher_ = queue_.launcher();
  WideScratch scratch_;
};

}  // namespace tailrace::cuda
