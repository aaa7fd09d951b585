#pragma once

#include <cstddef>
#include <cstdint>

#include "base/arithmetic.h"
#include "base/dtype.h"

namespace tailrace {

/// Tokens in one page of the KV cache.
inline constexpr int kPageTokens = 64;

/// A view of `count` contiguous rows of `width` values in device memory, starting at a multiple of 16 bytes.
struct Rows {
  void* data = nullptr;
  DType type = DType::f32;
  int count = 0;
  int width = 0;

  std::size_t row_bytes() const { return static_cast<std::size_t>(width) * size_of(type); }
  std::size_t bytes() const { return row_bytes() * static_cast<std::size_t>(count); }

  Rows slice(int first, int rows) const {
    return {static_cast<std::byte*>(data) + row_bytes() * static_cast<std::size_t>(first), type, rows, width};
  }
};

struct RowSpan {
  int first = 0;
  int count = 0;

  int end() const { return first + count; }
  Rows of(const Rows& rows) const { return rows.slice(first, count); }
};

/// A copy of a sequence's recurrent state, made on the way through a prompt.
struct Snapshot {
  /// Those that it holds, a multiple of kPageTokens. 0: none is made.
  std::int32_t tokens = 0;
  std::int32_t state = 0;
};

/// The recurrent states that a sequence reads and writes, as places in a `StatePool`.
struct StateUse {
  /// Receives all its rows, or if it decodes the first.
  std::int32_t state = 0;
  /// What it starts from, unless it starts at its first token: that state, or a snapshot.
  std::int32_t source = 0;
  /// How many tokens before its rows the source has only in its ring. -1: the source has its first row already.
  /// Zero unless the sequence decodes.
  std::int32_t replayed = 0;
  /// A sequence with drafts makes none.
  Snapshot snapshots[2] = {};  // NOLINT(modernize-avoid-c-arrays): kernels index it.
};

/// One sequence's part in a step: its rows are its last `rows` tokens.
struct BatchSequence {
  std::int32_t first_row = 0;
  std::int32_t rows = 1;
  /// Tokens in the cache once this step's are written. Zero marks padding: rows, or none, that read and write no page,
  /// and whose attention output is zero. Padding counts among `Batch::decode_count`.
  std::int32_t length = 0;
  /// Where its ceil(length / kPageTokens) blocks start in `Batch::pages`.
  std::int32_t first_block = 0;
  /// Dynamic NTK: log2 of the factor on the RoPE base. Zero for none; negative picks `Rope`'s second list.
  float rope_log2_stretch = 0;
  StateUse states = {};
};

struct BatchRow {
  std::int32_t token = 0;
  /// The position that RoPE sees. The place in the cache follows from the sequence's length instead.
  std::int32_t position = 0;
  std::int32_t sequence = 0;
  /// A row of `Batch::embeddings` that stands in for the token's own, or -1.
  std::int32_t embedding_row = -1;
  /// The adapter that applies to this row, or -1.
  std::int32_t adapter = -1;
  /// See `Rope::axes`. Zero for text.
  std::int32_t height_offset = 0;
  std::int32_t width_offset = 0;
  /// The later rows of its image, which are all in this step. See `PagedLayer::sees_whole_images`.
  std::int32_t sees_ahead = 0;
};

/// The tokens of one step. Pointers are to device memory. Rows are in the order of their sequences.
/// Ops launch by the counts alone and read all else on the device, so that a CUDA graph can serve many steps.
struct Batch {
  int row_count = 0;
  int sequence_count = 0;
  /// This many leading sequences decode, with one row each unless `decode_width` allows more. Those after them may
  /// have any number.
  int decode_count = 0;
  const BatchRow* rows = nullptr;
  const BatchSequence* sequences = nullptr;
  /// [blocks, page_columns], where a block is kPageTokens of a sequence's tokens. Column 0 has its page of
  /// `page_tokens`, and each layer names the column that has its page of the KV cache. Behind that layer's window, an
  /// entry means nothing.
  const std::int32_t* pages = nullptr;
  /// [pages of history, kPageTokens]: the sequences' token ids. `embed` writes them, unless this is null, and penalties
  /// and look-up read them.
  std::int32_t* page_tokens = nullptr;
  /// f32 rows of the hidden size; may be empty.
  Rows embeddings;
  int page_columns = 1;
  /// The most rows of a decoding sequence, up to 16. Above 1, all the sequences decode, and a row's result does not
  /// depend on later ones, even if those are not finite.
  int decode_width = 1;
  /// Zero, or what `Device::plan_shared_keys` last returned, for this batch.
  int shared_tiles = 0;

  TAILRACE_HOST_DEVICE int decode_rows() const { return decode_width > 1 ? row_count : decode_count; }

  TAILRACE_HOST_DEVICE int page(int block, int column) const {
    return pages[static_cast<std::ptrdiff_t>(block) * page_columns + column];
  }

  /// The id of a sequence's token number `index`.
  TAILRACE_HOST_DEVICE std::int32_t& history(const BatchSequence& sequence, int index) const {
    const std::ptrdiff_t own = page(sequence.first_block + index / kPageTokens, 0);
    return page_tokens[own * kPageTokens + index % kPageTokens];
  }
};

}  // namespace tailrace
