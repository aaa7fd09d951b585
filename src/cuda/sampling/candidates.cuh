// One block takes 10 us for each pass over a row of logits. So a row's blocks first gather the few that can matter,
// each from its own part, and the last to finish selects among those.
#pragma once

#include "cuda/sampling/select.cuh"
#include "cuda/sizes/sampler_scratch.h"

namespace tailrace::cuda {

/// A run of a row's logits, or those that were gathered from it, in any order.
struct Logits {
  const float* values;
  int count;
  int first_token = 0;
  /// Null for a run.
  const int* tokens = nullptr;

  __device__ int token(int index) const { return tokens != nullptr ? tokens[index] : first_token + index; }

  /// This block's share of a run.
  __device__ Logits own_part() const {
    const int each = ceil_div(count, gridDim.y);
    const int first = min(count, static_cast<int>(blockIdx.y) * each);
    return {values + first, min(each, count - first), first};
  }

  /// A key that at least `rank` of them reach, if there are so many.
  __device__ uint32_t key_under_rank(int rank) const {
    uint32_t best = 0;
    for_each_value(values, count, [&](int, float logit) { best = max(best, order_key(logit)); });
    return key_under_rank_of_threads(best, rank);
  }
};

/// The block's row of a CandidateLists.
class Candidates {
 public:
  __device__ Candidates(const CandidateLists& lists, int& count)
      : values_(lists.logits + static_cast<size_t>(blockIdx.x) * lists.room),
        tokens_(lists.tokens + static_cast<size_t>(blockIdx.x) * lists.room),
        room_(lists.room),
        count_(count) {}

  /// By the whole block. `passed_over` is called once for each of the other logits.
  template <typename IsWanted, typename PassedOver>
  __device__ void gather(const Logits& part, IsWanted is_wanted, PassedOver passed_over) const {
    __shared__ int start;
    int own = 0;
    for_each_value(part.values, part.count, [&](int, float logit) {
      if (is_wanted(logit)) {
        ++own;
      } else {
        passed_over(logit);
      }
    });
    const BlockScan<int> scan = block_scan(own);
    if (threadIdx.x == 0) start = atomicAdd(&count_, scan.total);
    __syncthreads();
    int place = start + scan.before;
    if (own == 0 || start + scan.total > room_) return;
    for_each_value(part.values, part.count, [&](int index, float logit) {
      if (is_wanted(logit)) put(place++, part.token(index), logit);
    });
  }

  /// By one thread.
  __device__ void add(int token, float logit) const { put(atomicAdd(&count_, 1), token, logit); }

  // These are for the last block.
  __device__ bool overflowed() const { return __ldcg(&count_) > room_; }
  __device__ Logits or_else(const Logits& row) const {
    return overflowed() ? row : Logits{values_, __ldcg(&count_), 0, tokens_};
  }

 private:
  __device__ void put(int place, int token, float logit) const {
    values_[place] = logit;
    tokens_[place] = token;
  }

  float* values_;
  int* tokens_;
  int room_;
  int& count_;
};

/// Whether all the row's other blocks have called this. What they wrote can then be read.
__device__ inline bool is_last_block(int& arrivals) {
  __syncthreads();
  int before = -1;
  if (threadIdx.x == 0) {
    asm volatile("atom.acq_rel.gpu.global.add.s32 %0, [%1], 1;" : "=r"(before) : "l"(&arrivals) : "memory");
  }
  return __syncthreads_or(before + 1 == gridDim.y) != 0;
}

}  // namespace tailrace::cuda
