// Finding a rank or a quantile without sorting.
#pragma once

#include "cuda/block.cuh"

namespace tailrace::cuda {

/// An integer that orders as the float does.
__device__ __forceinline__ uint32_t order_key(float value) {
  const uint32_t bits = __float_as_uint(value + 0.0F);  // Makes the two zeros equal.
  return (bits & 0x80000000U) != 0 ? ~bits : bits | 0x80000000U;
}

__device__ __forceinline__ float value_of_key(uint32_t key) {
  return __uint_as_float((key & 0x80000000U) != 0 ? key & 0x7fffffffU : ~key);
}

/// A score and its token, ordered so that the best is largest and of equals the lowest token.
__device__ __forceinline__ uint64_t ranked(float score, int token) {
  return static_cast<uint64_t>(order_key(score)) << 32 | ~static_cast<uint32_t>(token);
}

__device__ __forceinline__ int token_of(uint64_t entry) { return static_cast<int>(~static_cast<uint32_t>(entry)); }
__device__ __forceinline__ float score_of(uint64_t entry) { return value_of_key(entry >> 32); }

inline constexpr int kSelectThreads = 1024;

/// Calls `visit(token, value)` for this thread's share of a row, with several loads in flight.
template <typename Visit>
__device__ __forceinline__ void for_each_value(const float* row, int count, Visit visit) {
  constexpr int kBatch = 16;
  for (int first = threadIdx.x; first < count; first += kBatch * kSelectThreads) {
    float values[kBatch];
#pragma unroll
    for (int index = 0; index < kBatch; ++index) values[index] = row[min(first + index * kSelectThreads, count - 1)];
#pragma unroll
    for (int index = 0; index < kBatch; ++index) {
      if (first + index * kSelectThreads < count) visit(first + index * kSelectThreads, values[index]);
    }
  }
}

/// A key that at least `rank` of the block's threads reach, or 0. Its last bits stay clear, which lets in a few more.
__device__ __forceinline__ uint32_t key_under_rank_of_threads(uint32_t key, int rank) {
  if (rank == 1) return block_max(key, 0U);
  uint32_t found = 0;
  for (uint32_t bit = 1U << 31; bit >= 1U << 11; bit >>= 1) {
    if (__syncthreads_count(key >= (found | bit)) >= rank) found |= bit;
  }
  return found;
}

struct Histogram {
  static constexpr int kDigitBits = 11;
  static constexpr int kBins = 1 << kDigitBits;
  static_assert(kBins == 2 * kSelectThreads);

  // 64-bit sums in two words, as only 32-bit atomics are fast in shared memory.
  uint32_t low[kBins];
  uint32_t high[kBins];
  uint32_t found_bin;
  uint64_t found_above;

  __device__ void add(uint32_t bin, uint64_t weight) {
    const auto low_weight = static_cast<uint32_t>(weight);
    const uint32_t before = atomicAdd(&low[bin], low_weight);
    const uint32_t high_weight = (weight >> 32) + (before + low_weight < before ? 1 : 0);
    if (high_weight != 0) atomicAdd(&high[bin], high_weight);
  }

  __device__ uint64_t sum(int bin) const { return static_cast<uint64_t>(high[bin]) << 32 | low[bin]; }
};

struct Threshold {
  uint32_t key;
  /// The weight of all larger keys.
  uint64_t above;
};

/// The largest key at which the weight of it and all larger keys reaches `target_of(total weight)`, a figure from 1 to
/// the total. Weights are integers, so the result does not depend on the order of the sums.
template <typename KeyOf, typename WeightOf, typename TargetOf>
__device__ Threshold select_threshold(Histogram& histogram, const float* row, int count, KeyOf key_of,
                                      WeightOf weight_of, TargetOf target_of) {
  Threshold found{0, 0};
  uint64_t target = 0;
  uint32_t known_bits = 0;
#pragma unroll 1
  for (int shift = 2 * Histogram::kDigitBits; shift >= 0; shift -= Histogram::kDigitBits) {
    const int upper_bin = Histogram::kBins - 1 - 2 * threadIdx.x;
    for (const int bin : {upper_bin, upper_bin - 1}) histogram.low[bin] = histogram.high[bin] = 0;
    __syncthreads();
    for_each_value(row, count, [&](int token, float value) {
      const uint32_t key = key_of(token, value);
      if ((key & known_bits) != found.key) return;
      const uint64_t weight = weight_of(value);
      if (weight != 0) histogram.add((key >> shift) % Histogram::kBins, weight);
    });
    __syncthreads();

    const uint64_t upper = histogram.sum(upper_bin);
    const uint64_t both = upper + histogram.sum(upper_bin - 1);
    const BlockScan<uint64_t> scan = block_scan(both);
    if (known_bits == 0) target = target_of(scan.total);
    const uint64_t above = found.above + scan.before;
    if (above < target && target <= above + both) {
      const bool in_upper = target <= above + upper;
      histogram.found_bin = in_upper ? upper_bin : upper_bin - 1;
      histogram.found_above = in_upper ? above : above + upper;
    }
    __syncthreads();
    found = {found.key | histogram.found_bin << shift, histogram.found_above};
    known_bits = ~0U << shift;
  }
  return found;
}

/// The `rank`-th largest value of a row, counting from 1.
__device__ inline Threshold select_rank(Histogram& histogram, const float* row, int count, int rank) {
  return select_threshold(
      histogram, row, count, [](int, float value) { return order_key(value); }, [](float) { return 1; },
      [rank](uint64_t) { return rank; });
}

}  // namespace tailrace::cuda
