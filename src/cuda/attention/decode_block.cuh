// The queries of one block of the decode kernel, and where their results go.
#pragma once

#include "cuda/attention/staged_page.cuh"

namespace tailrace::cuda {

inline constexpr int kDecodeThreads = kDecodeWarps * kWarpLanes;

/// A span's queries, for one KV head.
class DecodeQueries {
 public:
  __device__ DecodeQueries(const AttentionCall& call, const KeySpan& span)
      : kv_head(blockIdx.x),
        first(span.first_query),
        count(span.queries),
        group_(call.group()),
        inverse_group_(0x80000000U / group_ + 1) {}

  /// Among its sequence's. A query past the block's end stands for its last.
  __device__ int row(int query) const { return __umulhi(2 * (first + min(query, count - 1)), inverse_group_); }
  __device__ int head(int query) const { return (kv_head - row(query)) * group_ + first + query; }
  __device__ bool are_last(const KeySpan& span) const { return first + count == span.rows * group_; }
  /// Below `query_heads` times the sequence's rows, and another for each of its blocks.
  __device__ int number(const KeySpan& span) const { return kv_head * span.rows * group_ + first; }

  int kv_head;
  int first;
  int count;

 private:
  int group_;
  unsigned inverse_group_;
};

template <typename T, int kHeadDim>
class DecodeResults {
 public:
  __device__ DecodeResults(const AttentionCall& call, const KeySpan& span, const DecodeQueries& queries)
      : call_(call), span_(span), queries_(queries) {}

  /// The warp's dimensions of the output, or of a partial result if the sequence has several.
  template <int kOutputs>
  __device__ __forceinline__ void store(int partial_index, const RunningAttention<kHeadDim, kOutputs>& running) const {
    const int warp = threadIdx.x / kWarpLanes;
    const int lane = lane_index();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float weight = running.total_weight(half);
      const int query = lane / 4 + 8 * half;
      if (query >= queries_.count) continue;
      const float scale = output_scale(running.largest[half], weight, sink_of(query));
      auto* output = reinterpret_cast<uint32_t*>(output_of(query));
      auto* partial = reinterpret_cast<float2*>(partial_of(partial_index, query));
#pragma unroll
      for (int tile = 0; tile < kOutputs / 8; ++tile) {
        const int pair = warp * kOutputs / 2 + 4 * tile + lane % 4;
        const float2 sums{running.output[tile][2 * half], running.output[tile][2 * half + 1]};
        if (span_.partials == 1) {
          output[pair] = pack_pair<T>(sums.x * scale, sums.y * scale);
        } else {
          partial[pair] = sums;
        }
      }
      if (span_.partials > 1 && warp == 0 && lane % 4 == 0) partial[kHeadDim / 2] = {running.largest[half], weight};
    }
  }

  /// Does nothing unless this block is the last of its queries' to finish.
  __device__ __forceinline__ void merge() const {
    __syncthreads();
    bool last = false;
    if (threadIdx.x == 0) {
      auto* arrivals = call_.plan.arrivals + span_.first_row * call_.shape.query_heads + queries_.number(span_);
      unsigned before;
      asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                   : "=r"(before)
                   : "l"(arrivals), "r"(span_.spans - 1)
                   : "memory");
      last = before == span_.spans - 1;
    }
    if (!__syncthreads_or(last)) return;
    // The time goes in waiting for loads, so each thread keeps as many in flight as it can.
    if (queries_.count * kQuads <= kDecodeThreads) {
      merge_quads<1, 17>();
    } else if (kHeadDim > 64 && queries_.count <= kDecodeQueries / 2) {
      merge_quads<kDecodeQueries / 2 * kQuads / kDecodeThreads, 1024 / kHeadDim>();
    } else {
      merge_quads<kDecodeQueries * kQuads / kDecodeThreads, 640 / kHeadDim>();
    }
  }

 private:
  static constexpr int kQuads = kHeadDim / 4;
  static constexpr int kPartialFloats = kHeadDim + 4;

  __device__ T* output_of(int query) const {
    return Heads<T, kHeadDim>{call_}.output(span_.first_row + queries_.row(query), queries_.head(query));
  }

  __device__ const float* sink_of(int query) const {
    return call_.sinks == nullptr ? nullptr : call_.sinks + queries_.head(query);
  }

  __device__ float* partial_of(int partial, int query) const {
    const size_t row = span_.first_partial_row + partial * span_.rows + queries_.row(query);
    return call_.plan.partials + (row * call_.shape.query_heads + queries_.head(query)) * kPartialFloats;
  }

  /// A thread takes kOwn quads of one query, and loads kBatch partial results at a time.
  template <int kOwn, int kBatch>
  __device__ __forceinline__ void merge_quads() const {
    constexpr int kThreadsEach = kQuads / kOwn;
    const int query = threadIdx.x / kThreadsEach;
    const int quad = threadIdx.x % kThreadsEach;
    if (query >= queries_.count) return;
    const int stride = span_.rows * call_.shape.query_heads * kPartialFloats;
    const float* stored = partial_of(0, query);
    float4 output[kOwn] = {};
    float largest = kNoScore;
    float weight = 0;
    for (int first = 0; first < span_.partials; first += kBatch) {
      float4 outputs[kBatch][kOwn];
      float2 totals[kBatch];
#pragma unroll
      for (int index = 0; index < kBatch; ++index, stored += stride) {
        if (first + index >= span_.partials) break;
#pragma unroll
        for (int own = 0; own < kOwn; ++own)
          outputs[index][own] = __ldcg(reinterpret_cast<const float4*>(stored) + own * kThreadsEach + quad);
        totals[index] = __ldcg(reinterpret_cast<const float2*>(stored + kHeadDim));
      }
#pragma unroll
      for (int index = 0; index < kBatch; ++index) {
        if (first + index >= span_.partials) break;
        const SpanMerge both(largest, totals[index].x);
#pragma unroll
        for (int own = 0; own < kOwn; ++own) {
          const float4& sum = output[own];
          const float4& later = outputs[index][own];
          output[own] = {both(sum.x, later.x), both(sum.y, later.y), both(sum.z, later.z), both(sum.w, later.w)};
        }
        weight = both(weight, totals[index].y);
        largest = both.largest;
      }
    }
    const float scale = output_scale(largest, weight, sink_of(query));
#pragma unroll
    for (int own = 0; own < kOwn; ++own) {
      reinterpret_cast<uint2*>(output_of(query))[own * kThreadsEach + quad] = pack_quad<T>(output[own] * scale);
    }
  }

  const AttentionCall& call_;
  const KeySpan& span_;
  const DecodeQueries& queries_;
};

}  // namespace tailrace::cuda
