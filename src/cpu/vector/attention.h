#pragma once

#include <vector>

#include "base/thread_pool.h"
#include "cpu/kv_cache.h"
#include "cpu/scratch.h"
#include "cpu/vector/kernels.h"
#include "device/needs.h"

namespace tailrace::cpu {

/// Shares attention among the threads. A task is some queries of one sequence and one KV head, and never part of
/// their keys.
class Attention {
 public:
  Attention(const Kernels& kernels, ThreadPool& pool) : kernels_(kernels), pool_(pool) {}

  static ScratchSize scratch_size(const Needs& needs);
  void reserve(const Needs& needs);

  void plan(const Batch& batch, const AttentionShape& shape, const Rope& rope);
  void compute_angles(const Batch& batch, const Rope& rope);
  /// In each of the `rows`, the keys and values follow `query_heads`.
  void write(const Rows& rows, int query_heads, const Batch& batch, const PagePool& cache, const PagedLayer& layer,
             const Rope& rope);
  void run(const Rows& qkv, const Batch& batch, const PagePool& cache, const PagedLayer& layer, const Rope& rope,
           const Rows& output);

 private:
  /// A sequence's queries for one KV head count row by row, and within a row head by head.
  struct Queries {
    int sequence = 0;
    int first = 0;
    int count = 0;
  };
  struct Call;

  float* cos_sin_of(int row, const Rope& rope) const;
  void store_row(const Call& call, int row, int first_key, float* scratch) const;
  void attend_run(const Call& call, const Queries& run, int kv_head, float* scratch) const;

  const Kernels& kernels_;
  ThreadPool& pool_;
  Scratch scratch_;
  /// Where a second RoPE's cosines and sines start in the shared scratch memory.
  std::size_t second_angles_ = 0;
  std::vector<Queries> runs_;
};

}  // namespace tailrace::cpu
