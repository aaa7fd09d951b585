#pragma once

#include <span>

#include "cuda/attention/kernels.h"

namespace tailrace::cuda {

class GpuCache final : public KvCache {
 public:
  GpuCache(const AttentionShape& shape, int pages);

  std::byte* layer(int index) const { return memory_.get() + index * layer_bytes_; }
  /// See `AttentionCall::wide_cache`. All the layers of a quantised cache share one, which follows them.
  std::byte* wide_layer(int index) const { return layer(shape().numerics.cache_bits < 16 ? shape().layers : index); }

 private:
  std::size_t layer_bytes_;
  Buffer memory_;
};

/// Whether `attend_paged` can add up the QKV GEMM's split-K sums itself, which saves a launch.
bool takes_split_rows(const Rows& qkv, const Batch& batch, const AttentionShape& shape);

/// The `plan_attention`, `attend_paged` and `attend_spans` ops.
class Attention {
 public:
  explicit Attention(Launcher& launcher) : launcher_(launcher) {}

  void use_scratch(const AttentionPlan& scratch) { scratch_ = scratch; }
  void plan(const Batch& batch, const KvCache& cache, const Rope& rope, std::span<const int> windows);
  void plan_second_rope(const Batch& batch, const KvCache& cache, const Rope& rope);
  void attend_paged(const Rows& qkv, const SplitRows& split, const Batch& batch, const GpuCache& cache,
                    const PagedLayer& layer, const Rope& rope, const Rows& output);
  /// As in `DraftOps`.
  void write_cache(const Rows& keys_and_values, const Batch& batch, const GpuCache& cache, const PagedLayer& layer,
                   const Rope& rope);
  void attend_spans(const Rows& qkv, const Spans& spans, int heads, const Rows& output);

 private:
  AttentionCall describe_call(const Batch& batch, const AttentionShape& shape, const PagedLayer& layer,
                              const Rope& rope) const;
  void attend_shared(const AttentionCall& call, int cache_pages);

  Launcher& launcher_;
  TensorMaps tensor_maps_;
  AttentionPlan scratch_;
};

}  // namespace tailrace::cuda
