#pragma once

#include "cuda/attention/query_tiles.cuh"
#include "cuda/encoder/text_attention.h"

namespace tailrace::cuda {

static_assert(kTextTileQueries == kTileQueries);

/// As `SpanTile`, for texts of any lengths. The list of tiles was uploaded before any of the step's kernels began.
template <typename Element, int kSize>
class PackedTile {
 public:
  using T = Element;
  using Call = TextAttentionCall;
  static constexpr int kHeadDim = kSize;

  __device__ explicit PackedTile(const Call& call, unsigned index = blockIdx.x)
      : call_(call), tile_(call.tiles[index / call.heads]), column_(index % call.heads * kHeadDim) {}

  static int blocks(const Call& call) { return call.tile_count * call.heads; }
  __device__ bool has_old_keys() const { return false; }
  __device__ bool unused() const { return false; }
  __device__ int visible_keys(int) const { return tile_.rows; }
  __device__ int keys_up_to(int) const { return 0; }
  __device__ int window() const { return 0; }
  __device__ int span_end(int) const { return -1; }
  __device__ const float* sink(int) const { return nullptr; }
  __device__ float score_scale() const {
    static_assert(has_16_bit_text_attention(kHeadDim));
    return kLog2E * (kHeadDim == 64 ? 0.125F : 0.17677669529663687F);
  }

  __device__ uint4 load_query(int query, int vector) const {
    return reinterpret_cast<const uint4*>(head_in(call_.qkv, min(tile_.first_query + query, tile_.rows - 1)))[vector];
  }

  __device__ T* output(int query) const {
    return tile_.first_query + query < tile_.rows ? head_in(call_.output, tile_.first_query + query) : nullptr;
  }

  __device__ KeyPage<T> page(int index) const {
    const T* keys = head_in(call_.qkv, index * kPageTokens) + call_.output.width;
    return {keys, keys + call_.output.width, call_.qkv.width, tile_.rows - index * kPageTokens};
  }

  /// For TMA, the rows are one matrix. A text's last page runs on into the next text, whose values get no weight.
  __device__ BoxPlace key_box(int index) const {
    return {call_.output.width + column_, tile_.first_row + index * kPageTokens, 0};
  }
  __device__ BoxPlace value_box(BoxPlace keys) const { return {keys.column + call_.output.width, keys.row, 0}; }

 private:
  __device__ T* head_in(const Rows& rows, int token) const {
    return static_cast<T*>(rows.data) + static_cast<size_t>(tile_.first_row + token) * rows.width + column_;
  }

  const Call& call_;
  TextTile tile_;
  int column_;
};

}  // namespace tailrace::cuda
