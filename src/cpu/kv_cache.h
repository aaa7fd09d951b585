#pragma once

#include <cstddef>

#include "base/arithmetic.h"
#include "cpu/memory.h"
#include "device/attention.h"
#include "device/batch.h"

namespace tailrace::cpu {

/// A head takes a multiple of this many floats, so that vector code needs no remainder loop.
inline constexpr int kHeadPadding = 16;

/// f32 keys and values. All of a page lies together, so that only pages that were used take memory.
class PagePool final : public KvCache {
 public:
  static int padded_head_size(const AttentionShape& shape) { return round_up(shape.head_size, kHeadPadding); }

  static std::size_t page_bytes(const AttentionShape& shape) {
    return sizeof(float) * 2 * block_floats(shape) * shape.kv_heads * shape.layers;
  }

  PagePool(const AttentionShape& shape, int pages)
      : KvCache(shape, pages), memory_(allocate_pages(page_bytes(shape) * pages)) {}

  /// Each has room for kPageTokens padded heads, in an order that the kernel path chooses.
  float* keys(int page, int layer, int kv_head) const {
    const std::size_t pair = (static_cast<std::size_t>(page) * shape().layers + layer) * shape().kv_heads + kv_head;
    return reinterpret_cast<float*>(memory_.get()) + pair * 2 * block_floats(shape());
  }
  float* values(int page, int layer, int kv_head) const { return keys(page, layer, kv_head) + block_floats(shape()); }

 private:
  static std::size_t block_floats(const AttentionShape& shape) {
    return static_cast<std::size_t>(kPageTokens) * padded_head_size(shape);
  }

  Buffer memory_;
};

/// Which of its sequence's tokens a row of the batch is.
inline int token_index(const BatchSequence& sequence, int row) {
  return sequence.length - sequence.rows + row - sequence.first_row;
}

inline int page_of(const Batch& batch, const BatchSequence& sequence, int token) {
  return batch.pages[sequence.first_page + token / kPageTokens];
}

inline std::int32_t& page_token(const Batch& batch, const BatchSequence& sequence, int token) {
  const auto page = static_cast<std::size_t>(page_of(batch, sequence, token));
  return batch.page_tokens[page * kPageTokens + token % kPageTokens];
}

}  // namespace tailrace::cpu
