#pragma once

#include "cpu/scratch.h"
#include "cpu/vector/kernels.h"
#include "cpu/wide_attention.h"

namespace tailrace::cpu {

/// A wide head's two units hold a `PageLayout` of its size. A latent head's one unit holds such a page up to its
/// values, which are made from the keys whenever the page is read.
class VectorWideOps final : public HostWideOps {
 public:
  VectorWideOps(Device& device, const Kernels& kernels, ThreadPool& pool)
      : HostWideOps(device, pool), kernels_(kernels) {}

  static ScratchSize scratch_size(const Needs& needs);
  void reserve(const Needs& needs, int threads) { scratch_ = Scratch(scratch_size(needs), threads); }

 private:
  void store(const WideHead& head, int token, const float* key, const float* value, int thread) const override;
  void attend_run(const WideHead& head, std::span<const WideQuery> queries, int thread) const override;

  const Kernels& kernels_;
  Scratch scratch_;
};

}  // namespace tailrace::cpu
