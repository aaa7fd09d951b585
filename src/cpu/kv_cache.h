#pragma once

#include <algorithm>
#include <cstddef>

#include "cpu/memory.h"
#include "device/attention.h"
#include "device/batch.h"

namespace tailrace::cpu {

/// All of a page lies together, so that only pages that were used take memory.
class PagePool final : public KvCache {
 public:
  /// `head_bytes` hold one page of one KV head in one layer, laid out as the kernel path chooses.
  PagePool(const AttentionShape& shape, int pages, std::size_t head_bytes)
      : KvCache(shape, pages),
        head_bytes_(head_bytes),
        memory_(allocate_pages(head_bytes * shape.kv_heads * shape.layers * pages)) {}

  std::byte* head(int page, int layer, int kv_head) const {
    const std::size_t index = (static_cast<std::size_t>(page) * shape().layers + layer) * shape().kv_heads + kv_head;
    return memory_.get() + index * head_bytes_;
  }

 private:
  std::size_t head_bytes_;
  Buffer memory_;
};

/// Which of its sequence's tokens a row of the batch is.
inline int token_index(const BatchSequence& sequence, int row) {
  return sequence.length - sequence.rows + row - sequence.first_row;
}

inline int page_of(const Batch& batch, const BatchSequence& sequence, const PagedLayer& layer, int token) {
  return batch.page(sequence.first_block + token / kPageTokens, layer.column);
}

}  // namespace tailrace::cpu
