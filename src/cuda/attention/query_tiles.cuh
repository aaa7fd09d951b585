// The kinds of tile that the prefill kernels take: kTileQueries queries, and the keys that they see, in pages.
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

/// One KV head's pages in the cache of 16 bits, from some row of `Batch::pages` on.
template <typename T, int kHeadDim>
class CachedKeys {
 public:
  __device__ KeyPage<T> page(int index) const {
    const AttentionCall& call = heads_.call;
    const T* keys = reinterpret_cast<const T*>(call.page(call.wide_cache, {kHeadDim, 16}, pool_page(index), kv_head_));
    return {keys, keys + kPageTokens * kHeadDim, kHeadDim, kPageTokens};
  }

  /// For TMA, the cache is matrices of one page's keys or values.
  __device__ BoxPlace key_box(int index) const {
    return {0, 0, (pool_page(index) * heads_.call.shape.kv_heads + kv_head_) * 2};
  }
  __device__ BoxPlace value_box(BoxPlace keys) const { return {0, 0, keys.matrix + 1}; }

  __device__ float score_scale() const { return heads_.call.score_scale; }

 protected:
  __device__ explicit CachedKeys(const AttentionCall& call)
      : heads_{call}, kv_head_(blockIdx.x % call.shape.kv_heads) {}

  __device__ int pool_page(int index) const { return heads_.call.pool_page(first_block_ + index); }
  __device__ int head_at(unsigned query) const { return kv_head_ * heads_.call.group() + query % heads_.call.group(); }

  Heads<T, kHeadDim> heads_;
  int kv_head_;
  int first_block_ = 0;
};

/// Part of a prompt, with causal attention over the cache. Its keys and pages count from the first page that it reads.
template <typename Element, int kSize>
class PromptTile : public CachedKeys<Element, kSize> {
  using CachedKeys<Element, kSize>::heads_;

 public:
  using T = Element;
  using Call = AttentionCall;
  static constexpr int kHeadDim = kSize;

  __device__ explicit PromptTile(const Call& call)
      : CachedKeys<T, kSize>(call),
        tile_(call.plan.tiles[blockIdx.x / call.shape.kv_heads]),
        first_page_(call.first_page_seen(tile_.sequence.length - tile_.sequence.rows + token_of(0))) {
    this->first_block_ = tile_.sequence.first_block + first_page_;
  }

  static int blocks(const Call& call) { return call.plan.tile_count * call.shape.kv_heads; }
  /// Whether the keys are older than the kernel before, and so can be fetched while it runs.
  __device__ bool has_old_keys() const { return false; }
  __device__ bool unused() const { return tile_.sequence.rows == 0; }

  /// The keys up to a query's own. A query past the sequence's end stands for its last token.
  __device__ int keys_up_to(int query) const {
    return tile_.sequence.length - tile_.sequence.rows + token_of(query) + 1 - first_page_ * kPageTokens;
  }

  __device__ int visible_keys(int query) const {
    const Call& call = heads_.call;
    if (!call.layer.sees_whole_images) return keys_up_to(query);
    return keys_up_to(query) + call.batch.rows[tile_.sequence.first_row + token_of(query)].sees_ahead;
  }

  __device__ const float* sink(int query) const {
    return heads_.call.sinks == nullptr ? nullptr : heads_.call.sinks + head_of(query);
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

 private:
  __device__ int token_of(int query) const {
    return min(static_cast<int>(static_cast<unsigned>(tile_.first_query + query) / heads_.call.group()),
               tile_.sequence.rows - 1);
  }

  __device__ int head_of(int query) const { return this->head_at(tile_.first_query + query); }

  QueryTile tile_;
  int first_page_;
};

/// Pages that decoding sequences share, whose queries see all of them. Its outputs are partial results.
template <typename Element, int kSize>
class SharedKeysTile : public CachedKeys<Element, kSize> {
  using CachedKeys<Element, kSize>::heads_;

 public:
  using T = Element;
  using Call = AttentionCall;
  static constexpr int kHeadDim = kSize;

  __device__ explicit SharedKeysTile(const Call& call)
      : CachedKeys<T, kSize>(call), tile_(call.plan.shared_tiles[blockIdx.x / call.shape.kv_heads]) {
    this->first_block_ = tile_.first_block;
    if (unused() || threadIdx.x >= kTileQueries) return;
    // Each of these would otherwise be a trip to memory after the queries exist.
    const int row = row_of(threadIdx.x);
    prefetch_to_l1(call.plan.partial_rows + row);
    for (int pair = 0; pair < call.rope.dimensions / 2; pair += 16) {
      prefetch_to_l1(call.plan.angles + static_cast<size_t>(row) * (kHeadDim / 2) + pair);
    }
  }

  static int blocks(const Call& call) { return call.batch.shared_tiles * call.shape.kv_heads; }
  __device__ bool has_old_keys() const { return heads_.call.wide_cache == heads_.call.cache; }
  __device__ bool unused() const { return tile_.pages == 0; }
  __device__ int visible_keys(int) const { return tile_.pages * kPageTokens; }
  __device__ int keys_up_to(int) const { return 0; }
  __device__ int window() const { return 0; }
  __device__ int span_end(int) const { return -1; }

  __device__ bool has_simple_queries() const { return heads_.call.has_simple_queries(); }
  __device__ uint4 load_query(int query, int vector) const {
    return heads_.load_simple_query(row_of(query), head_of(query), vector).template pack<T>();
  }
  __device__ uint4 prepare_query(int query, int vector) const {
    return heads_.load_prepared(row_of(query), head_of(query), vector).template pack<T>();
  }

  /// Laid out as in `AttentionPlan::partials`.
  __device__ float* output(int query) const {
    if (query >= tile_.queries) return nullptr;
    const Call& call = heads_.call;
    const PartialRows rows = call.plan.partial_rows[row_of(query)];
    const size_t row = rows.first + tile_.partial * rows.stride;
    return call.plan.partials + (row * call.shape.query_heads + head_of(query)) * (kHeadDim + 4);
  }

 private:
  static __device__ void prefetch_to_l1(const void* address) {
    asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
  }

  __device__ unsigned number_of(int query) const { return tile_.first_query + min(query, tile_.queries - 1); }
  __device__ int row_of(int query) const {
    return __ldg(heads_.call.shared_readers() + tile_.first_reader + number_of(query) / heads_.call.group());
  }
  __device__ int head_of(int query) const { return this->head_at(number_of(query)); }

  SharedTile tile_;
};

/// Part of a span, whose queries see all its keys, straight from the rows.
template <typename Element, int kSize>
class SpanTile {
 public:
  using T = Element;
  using Call = SpanAttentionCall;
  static constexpr int kHeadDim = kSize;

  __device__ explicit SpanTile(const Call& call, unsigned index = blockIdx.x) : call_(call) {
    int run = 0;
    unsigned tile = index;
    for (; index >= call.runs[run].end_tile; ++run) tile = index - call.runs[run].end_tile;
    length_ = call.runs[run].length;
    const int tiles_each = ceil_div(length_, kTileQueries);
    first_query_ = tile % tiles_each * kTileQueries;
    column_ = tile / tiles_each % call.heads * kHeadDim;
    span_ = tile / tiles_each / call.heads;
    first_row_ = call.runs[run].first_row + span_ * length_;
  }

  static int blocks(const Call& call) { return call.query_tiles(); }
  __device__ bool has_old_keys() const { return false; }
  __device__ bool unused() const { return false; }
  __device__ int visible_keys(int) const { return length_; }
  __device__ int keys_up_to(int) const { return 0; }
  __device__ int window() const { return 0; }
  __device__ int span_end(int) const { return -1; }

  __device__ const float* sink(int) const { return nullptr; }
  __device__ float score_scale() const {
    static_assert(kHeadDim == 64 || kHeadDim == 80 || kHeadDim == 128);
    return kLog2E * (kHeadDim == 64 ? 0.125F : kHeadDim == 80 ? 0.11180339887498948F : 0.08838834764831845F);
  }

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
