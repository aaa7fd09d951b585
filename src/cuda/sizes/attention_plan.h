// How attention's work is divided among blocks, and the memory that this takes.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/sizes/limits.h"
#include "cuda/sizes/page_layout.h"
#include "device/common/arena.h"
#include "device/needs.h"

struct float2;

namespace tailrace::cuda {

/// Split-KV, as in flash-decoding: some pages of a decoding sequence, which one block attends over for each KV head.
struct KeySpan {
  /// The sequence, which is also its row; -1 for an unused entry.
  std::int32_t sequence;
  std::int32_t length;
  /// As in `BatchSequence`.
  std::int32_t first_block;
  std::int32_t first_page;
  std::int32_t end_page;
  /// How many the sequence has.
  std::int32_t spans;
  /// The sequence's partial results are consecutive. A span leaves one, or one for each fixed span in it.
  std::int32_t first_partial;
  std::int32_t partials;
  std::int32_t own_partial;
  /// The first fixed span in it, or kFixedSpans if none are fixed.
  std::int32_t fixed_span;
};

/// The query heads that one block of the decode kernel takes: the rows of one MMA.
inline constexpr int kDecodeHeads = 16;

/// The queries of a prefill block. Those of one KV head are numbered token by token, so that they share its keys.
inline constexpr int kTileQueries = 128;

struct QueryTile {
  /// Has no rows in an unused entry.
  BatchSequence sequence;
  std::int32_t first_query;
};

/// A step's work lists, which the GPU makes from the batch so that a CUDA graph can serve many steps.
struct AttentionPlan {
  /// [rows, head_dim / 2]: the cosine and sine for each pair that RoPE rotates.
  float2* angles = nullptr;
  /// [cache groups, spans_each].
  KeySpan* spans = nullptr;
  int spans_each = 0;
  QueryTile* tiles = nullptr;
  /// [partials, query heads, head_dim + 4]: an unnormalised output, then its largest score and sum of weights.
  float* partials = nullptr;
  /// [sequences, query heads]: how many spans have finished. Zero between launches.
  std::int32_t* arrivals = nullptr;
  /// Keys are split into about this many spans, and each sequence may add one.
  int even_spans = 0;
  int span_count = 0;
  int tile_count = 0;
};

struct DecodeShape {
  int blocks_a_multiprocessor;
  /// The pages that a block fetches ahead.
  int stages;
};

DecodeShape decode_shape(const GpuLimits& gpu, const AttentionShape& shape, int sequences);

/// `plan` with its counts filled in: bounds that hold whatever the sequences' lengths are.
AttentionPlan with_counts(AttentionPlan plan, const GpuLimits& gpu, const AttentionShape& shape, int decode_sequences,
                          int prefill_sequences, int prefill_rows);

// These two throw CheckpointError for heads that the kernels do not cover.
AttentionPlan carve_attention_plan(Arena& arena, const GpuLimits& gpu, const Needs& needs);
std::size_t cache_page_bytes(const AttentionShape& shape);

}  // namespace tailrace::cuda
