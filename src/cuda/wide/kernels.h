// The kernels of wide attention, which run in this order: one that prepares the queries and writes the cache, the
// attention itself, a merge where keys were split among blocks, and for a latent layer the values' projection.
#pragma once

#include "cuda/runtime.h"
#include "cuda/sizes/packed.h"
#include "cuda/sizes/wide_scratch.h"
#include "device/wide_attention.h"

namespace tailrace::cuda {

/// One layer's part of a `GpuCache`.
struct WideCache {
  std::byte* memory = nullptr;
  std::size_t layer_bytes = 0;
  std::size_t unit_bytes = 0;
  /// The units that lie together in each of the cache's layers.
  int layer_units = 0;

  /// That unit of page 0.
  TAILRACE_HOST_DEVICE std::byte* first(int unit) const {
    return memory + unit / layer_units * layer_bytes + unit % layer_units * unit_bytes;
  }
  TAILRACE_HOST_DEVICE std::size_t page_stride() const { return layer_units * unit_bytes; }
};

/// Rows of the compute type that start with heads.
struct HeadRows {
  void* data = nullptr;
  int width = 0;
  int head_stride = 0;

  template <typename T>
  TAILRACE_HOST_DEVICE T* head(int row, int index) const {
    return static_cast<T*>(data) + static_cast<std::ptrdiff_t>(row) * width + std::ptrdiff_t{index} * head_stride;
  }
};

struct WideCall {
  DType type = DType::f16;
  Batch batch;
  WideLayer layer;
  WideCache cache;
  /// After their norm and RoPE.
  HeadRows queries;
  /// May be the queries.
  HeadRows output;
  WideScratch scratch;

  TAILRACE_HOST_DEVICE int group() const { return layer.query_heads / layer.kv_heads; }
};

/// How one launch of the attention divides its work.
struct WideGrid {
  /// Whether it takes the decoding sequences, or the others.
  bool decodes = false;
  int blocks = 0;
  /// The most blocks among which a tile's keys are split.
  int most_parts = 1;
  /// The row of `WideScratch::partials` at which its own start.
  int first_partial = 0;
};

/// Norms and rotates the queries in place, and caches the keys and values that follow them.
void prepare_wide_heads(Launcher& launcher, const WideCall& call, const Rope& rope);

/// Caches the latents. Unless `queries` is empty, it also makes `call.queries` from them.
void prepare_latents(Launcher& launcher, const WideCall& call, const LatentLayer& layer, const Rope& rope,
                     const Rows& queries, const Rows& latents);
/// From one head's matrix to the next's.
inline std::ptrdiff_t head_bytes_of(const LatentLayer::Matrices& matrices) {
  return matrices.size() > 1 ? packed_of(*matrices[1]).weights - packed_of(*matrices[0]).weights : 0;
}
/// From `call.output`.
void project_values(Launcher& launcher, const WideCall& call, const LatentLayer& layer, const Rows& output);
void copy_leading_columns(Launcher& launcher, const Rows& input, const Rows& output);

void attend_wide_sm80(Launcher& launcher, const WideCall& call, const WideGrid& grid);
void attend_wide_sm90(Launcher& launcher, const WideCall& call, const WideGrid& grid);
/// For the queries of the first `rows` rows.
void merge_wide_parts(Launcher& launcher, const WideCall& call, int rows);

inline constexpr int kFewRowsHeads = 32;
/// All that follows `prepare_latents`, for very few rows of up to so many heads.
void attend_few_rows(Launcher& launcher, const WideCall& call, const LatentLayer& layer, const Rows& output);

}  // namespace tailrace::cuda
