// What the two prefill kernels share: a block's queries, on their way in and out.
#pragma once

#include "cuda/attention/heads.cuh"
#include "cuda/attention/softmax.cuh"

namespace tailrace::cuda {

template <typename T, int kHeadSize>
class PrefillTile {
 public:
  using Head = Heads<T, kHeadSize>;
  static constexpr int kBytesOf16 = 16 * Head::kRowBytes;

  __device__ explicit PrefillTile(const AttentionCall& call)
      : heads_{call}, tile_(call.plan.tiles[blockIdx.x / call.shape.kv_heads]), kv_head_(blockIdx.x % call.shape.kv_heads) {}

  __device__ bool unused() const { return tile_.sequence.rows == 0; }
  __device__ int kv_head() const { return kv_head_; }
  __device__ int page(int index) const { return heads_.call.batch.pages[tile_.sequence.first_page + index]; }
  __device__ const T* keys(int page_index) const { return heads_.keys(page(page_index), kv_head_); }

  /// How many keys one of the tile's queries sees. A query past the sequence's end sees as many as the last.
  __device__ int visible_keys(int query) const {
    const int token = (tile_.first_query + query) / heads_.call.group();
    return min(tile_.sequence.length - tile_.sequence.rows + token + 1, tile_.sequence.length);
  }

  /// A warp brings 16 queries, from `first` on, to `staging` in shared memory.
  __device__ __forceinline__ void stage_queries(int first, uint32_t staging) const {
    constexpr int kTurns = 16 * Head::kVectors / kWarpLanes;
    const int vector = lane_index() % Head::kVectors;
    uint4 values[kTurns];
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const Query query = locate(first + row_in_turn(turn));
      values[turn] = heads_.load_turned(query.row, query.head, vector);
    }
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      store_shared(staging + swizzled_offset<Head::kRowBytes>(row_in_turn(turn), vector), values[turn]);
    }
    __syncwarp();
  }

  /// A warp stores the results for 16 queries, by way of `staging` so that it writes whole lines.
  __device__ __forceinline__ void store_results(int first, const RunningAttention<kHeadSize>& running,
                                                std::byte* staging) const {
    const int lane = lane_index();
    __syncwarp();
#pragma unroll
    for (int query = 0; query < 2; ++query) {
      const float weight = running.total_weight(query);
      const float scale = weight == 0 ? 0 : 1 / weight;
#pragma unroll
      for (int vector = 0; vector < Head::kVectors; ++vector) {
        const float(&sums)[4] = running.output[vector];
        std::byte* to = staging + swizzled_offset<Head::kRowBytes>(lane / 4 + 8 * query, vector);
        reinterpret_cast<uint32_t*>(to)[lane % 4] = pack_pair<T>(sums[2 * query] * scale, sums[2 * query + 1] * scale);
      }
    }
    __syncwarp();
    const int vector = lane % Head::kVectors;
#pragma unroll
    for (int turn = 0; turn < 16 * Head::kVectors / kWarpLanes; ++turn) {
      const Query query = locate(first + row_in_turn(turn));
      if (!query.exists) continue;
      reinterpret_cast<uint4*>(heads_.output(query.row, query.head))[vector] =
          *reinterpret_cast<const uint4*>(staging + swizzled_offset<Head::kRowBytes>(row_in_turn(turn), vector));
    }
  }

 private:
  struct Query {
    /// The sequence's last row if the query does not exist.
    int row;
    int head;
    bool exists;
  };

  static __device__ int row_in_turn(int turn) { return (turn * kWarpLanes + lane_index()) / Head::kVectors; }

  __device__ Query locate(int query) const {
    const unsigned group = heads_.call.group();
    const unsigned number = tile_.first_query + query;
    const int token = number / group;
    return {tile_.sequence.first_row + min(token, tile_.sequence.rows - 1),
            static_cast<int>(kv_head_ * group + number % group), token < tile_.sequence.rows};
  }

  Head heads_;
  QueryTile tile_;
  int kv_head_;
};

}  // namespace tailrace::cuda
