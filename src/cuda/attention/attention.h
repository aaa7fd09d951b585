#pragma once

#include "cuda/attention/kernels.h"

namespace tailrace::cuda {

class CardCache final : public KvCache {
 public:
  CardCache(const AttentionShape& shape, int pages);

  std::byte* layer(int index) const { return memory_.get() + index * layer_bytes_; }
  /// See `AttentionCall::wide_cache`. All the layers of a quantised cache share one, which follows them.
  std::byte* wide_layer(int index) const { return layer(shape().numerics.cache_bits < 16 ? shape().layers : index); }

 private:
  std::size_t layer_bytes_;
  Buffer memory_;
};

/// The `plan_attention`, `attend` and `attend_tiles` ops.
class Attention {
 public:
  static AttentionPlan carve_scratch(Carver& carver, const CardLimits& card, const StepLimits& limits);

  explicit Attention(Launcher& launcher) : launcher_(launcher) {}

  void use_scratch(const AttentionPlan& scratch) { scratch_ = scratch; }
  void plan(const Batch& batch, const KvCache& cache, const Rope& rope);
  void attend(const Rows& qkv, const Batch& batch, const CardCache& cache, int layer, const Rope& rope,
              const Rows& output);
  void attend_tiles(const Rows& qkv, int tokens, int heads, const Rows& output);

 private:
  AttentionCall describe_call(const Batch& batch, const AttentionShape& shape, const Rope& rope) const;

  Launcher& launcher_;
  BoxDescriber describer_;
  AttentionPlan scratch_;
};

}  // namespace tailrace::cuda
