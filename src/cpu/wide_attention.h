#pragma once

#include <cstddef>
#include <span>

#include "base/thread_pool.h"
#include "cpu/kv_cache.h"
#include "device/wide_attention.h"

namespace tailrace::cpu {

/// One wide KV head of one sequence. Its units are neighbours in memory, so a kernel path may lay them out as one.
struct WideHead {
  const PagePool& cache;
  const Batch& batch;
  const BatchSequence& sequence;
  const WideLayer& layer;
  int kv_head;

  std::byte* page(int token) const {
    return cache.head(page_of(batch, sequence, layer.paged, token), 0, layer.key_unit(kv_head));
  }
};

struct WideQuery {
  /// After its norm and RoPE.
  const float* head = nullptr;
  /// It sees so many tokens, which is no fewer than the query before it does.
  int visible = 0;
  /// May be `head`.
  float* result = nullptr;
};

/// All of wide attention but the layout of its pages, which is a kernel path's.
class HostWideOps : public WideOps {
 public:
  /// These many queries share each fetch of a page.
  static constexpr int kMostQueries = 192;

  HostWideOps(Device& device, ThreadPool& pool) : device_(device), pool_(pool) {}

  void attend(const Rows& qkv, const Batch& batch, KvCache& cache, const WideLayer& layer, const Rope& rope,
              const Rows& output) final;
  void attend_latent(const LatentRows& rows, const Batch& batch, KvCache& cache, const LatentLayer& layer,
                     const Rope& rope, const Rows& output) final;
  void write_latents(const Rows& latents, const Batch& batch, KvCache& cache, const LatentLayer& layer,
                     const Rope& rope) final;
  void copy_leading(const Rows& input, const Rows& output) final;

 private:
  /// `value` is null in a latent layer.
  virtual void store(const WideHead& head, int token, const float* key, const float* value, int thread) const = 0;
  virtual void attend_run(const WideHead& head, std::span<const WideQuery> queries, int thread) const = 0;

  /// Rows of both start with their heads, which are `key_dim` apart.
  void attend_cached(const Rows& queries, const Batch& batch, const PagePool& cache, const WideLayer& layer,
                     const Rows& output);
  /// Each of the `matrices` takes the start of its head in `from` to the start of its head in `to`.
  void multiply_heads(const LatentLayer::Matrices& matrices, const Rows& from, std::ptrdiff_t from_stride,
                      const Rows& to, std::ptrdiff_t to_stride, float* scratch);

  Device& device_;
  ThreadPool& pool_;
};

}  // namespace tailrace::cpu
