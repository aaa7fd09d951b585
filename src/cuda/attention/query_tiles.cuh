// The two kinds of tile that the prefill kernels take: kTileQueries queries, and the keys that they see, in pages.
#pragma once

#include "cuda/attention/heads.cuh"

namespace tailrace::cuda {

/// A page's keys and values in global memory.
template <typename T>
struct KeyPage {
  const T* keys;
  const T* values;
  /// Elements from one token to the next.
  int pitch;
  /// The rows that may be read.
  int rows;
};

/// Part of a prompt, with causal attention over the cache. Its keys and pages count from the first page that it reads.
template <typename Element, int kSize>
class PromptTile {
 public:
  using T = Element;
  using Call = AttentionCall;
  static constexpr int kHeadDim = kSize;

  __device__ explicit PromptTile(const Call& call)
      : heads_{call},
        tile_(call.plan.tiles[blockIdx.x / call.shape.kv_heads]),
        kv_head_(blockIdx.x % call.shape.kv_heads),
        first_page_(call.first_page_seen(tile_.sequence.length - tile_.sequence.rows + token_of(0))) {}

  __device__ bool unused() const { return tile_.sequence.rows == 0; }

  /// A query past the sequence's end stands for its last token.
  __device__ int visible_keys(int query) const {
    return tile_.sequence.length - tile_.sequence.rows + token_of(query) + 1 - first_page_ * kPageTokens;
  }

  /// Zero for none.
  __device__ int window() const { return heads_.call.layer.window; }

  /// Where the fixed span that holds a page ends, if spans are fixed.
  __device__ int span_end(int page) const {
    if (!heads_.call.shape.numerics.batch_invariant) return -1;
    return fixed_span_start(fixed_span_of(first_page_ + page) + 1) - first_page_;
  }

  __device__ uint4 load_query(int query, int vector) const {
    return heads_.load_simple_query(tile_.sequence.first_row + token_of(query), head_of(query), vector)
        .template pack<T>();
  }

  /// Null for a query past the end.
  __device__ T* output(int query) const {
    if (tile_.first_query + query >= tile_.sequence.rows * heads_.call.group()) return nullptr;
    return heads_.output(tile_.sequence.first_row + token_of(query), head_of(query));
  }

  __device__ KeyPage<T> page(int index) const {
    const Call& call = heads_.call;
    const T* keys = reinterpret_cast<const T*>(call.page(call.wide_cache, {kHeadDim, 16}, pool_page(index), kv_head_));
    return {keys, keys + kPageTokens * kHeadDim, kHeadDim, kPageTokens};
  }

  /// For TMA, the cache is matrices of one page's keys or values.
  __device__ BoxPlace key_box(int index) const {
    return {0, 0, (pool_page(index) * heads_.call.shape.kv_heads + kv_head_) * 2};
  }
  __device__ BoxPlace value_box(BoxPlace keys) const { return {0, 0, keys.matrix + 1}; }

 private:
  __device__ int pool_page(int index) const {
    return heads_.call.pool_page(tile_.sequence.first_block + first_page_ + index);
  }

  __device__ int token_of(int query) const {
    return min(static_cast<int>(static_cast<unsigned>(tile_.first_query + query) / heads_.call.group()),
               tile_.sequence.rows - 1);
  }

  __device__ int head_of(int query) const {
    return kv_head_ * heads_.call.group() + static_cast<unsigned>(tile_.first_query + query) % heads_.call.group();
  }

  Heads<T, kHeadDim> heads_;
  QueryTile tile_;
  int kv_head_;
  int first_page_;
};

/// Part of a span, whose queries see all its keys, straight from the rows.
template <typename Element, int kSize>
class SpanTile {
 public:
  using T = Element;
  using Call = SpanAttentionCall;
  static constexpr int kHeadDim = kSize;

  __device__ explicit SpanTile(const Call& call) : call_(call) {
    int run = 0;
    unsigned tile = blockIdx.x;
    for (; blockIdx.x >= call.runs[run].end_tile; ++run) tile = blockIdx.x - call.runs[run].end_tile;
    length_ = call.runs[run].length;
    const int tiles_each = ceil_div(length_, kTileQueries);
    first_query_ = tile % tiles_each * kTileQueries;
    column_ = tile / tiles_each % call.heads * kHeadDim;
    span_ = tile / tiles_each / call.heads;
    first_row_ = call.runs[run].first_row + span_ * length_;
  }

  __device__ bool unused() const { return false; }
  __device__ int visible_keys(int) const { return length_; }
  __device__ int window() const { return 0; }
  __device__ int span_end(int) const { return -1; }

  __device__ uint4 load_query(int query, int vector) const {
    return reinterpret_cast<const uint4*>(row_of(call_.qkv, min(first_query_ + query, length_ - 1)))[vector];
  }

  __device__ T* output(int query) const {
    return first_query_ + query < length_ ? row_of(call_.output, first_query_ + query) : nullptr;
  }

  __device__ KeyPage<T> page(int index) const {
    const T* keys = row_of(call_.qkv, index * kPageTokens) + call_.output.width;
    return {keys, keys + call_.output.width, call_.qkv.width, length_ - index * kPageTokens};
  }

  /// For TMA, the rows are one matrix a span.
  __device__ BoxPlace key_box(int index) const { return {call_.output.width + column_, index * kPageTokens, span_}; }
  __device__ BoxPlace value_box(BoxPlace keys) const { return {keys.column + call_.output.width, keys.row, span_}; }

 private:
  __device__ T* row_of(const Rows& rows, int token) const {
    return static_cast<T*>(rows.data) + static_cast<size_t>(first_row_ + token) * rows.width + column_;
  }

  const Call& call_;
  int length_;
  int first_query_;
  int column_;
  int span_;
  int first_row_;
};

/// As `with_heads`, with the size that only towers have.
template <typename Function>
void with_span_heads(DType compute_type, int head_dim, Function function) {
  if (head_dim != 80) return with_heads<128>(compute_type, head_dim, function);
  with_type(compute_type, [&](auto type) { function(type, std::integral_constant<int, 80>{}); });
}

}  // namespace tailrace::cuda
