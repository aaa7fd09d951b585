#pragma once

#include "base/thread_pool.h"
#include "cpu/scratch.h"
#include "cpu/vector/kernels.h"

namespace tailrace::cpu {

/// Shares a vision transformer's attention among the threads. A task is some queries of one tile and one head. It lays
/// the keys and values out as the cache would, a page at a time, so its memory does not grow with the tile.
class SpanAttention {
 public:
  SpanAttention(const Kernels& kernels, ThreadPool& pool) : kernels_(kernels), pool_(pool) {}

  static ScratchSize scratch_size();
  void reserve() { scratch_ = Scratch(scratch_size(), pool_.threads()); }

  void run(const Rows& qkv, int tokens, int heads, const Rows& output);

 private:
  /// Some queries of one tile, whose rows `qkv` and `output` are.
  struct Task {
    Rows qkv;
    Rows output;
    int head_dim = 0;
    int head = 0;
    int first = 0;
    int count = 0;
  };

  void attend(const Task& task, float* scratch) const;

  const Kernels& kernels_;
  ThreadPool& pool_;
  Scratch scratch_;
};

}  // namespace tailrace::cpu
