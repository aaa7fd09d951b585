// How attention's work is divided among blocks, and the memory that this takes.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/sizes/limits.h"
#include "cuda/sizes/page_layout.h"
#include "cuda/sizes/shared_keys.h"
#include "device/common/arena.h"
#include "device/needs.h"

struct float2;

namespace tailrace::cuda {

/// Split-KV, as in flash-decoding: some pages and some queries of a decoding sequence, which one block takes for each
/// KV head.
struct KeySpan {
  /// A KV head's queries are numbered row by row, and within a row head by head. An unused entry has none.
  std::int32_t first_query;
  std::int32_t queries;
  // These four are as in `BatchSequence`.
  std::int32_t first_row;
  std::int32_t rows;
  std::int32_t length;
  std::int32_t first_block;
  std::int32_t first_page;
  std::int32_t end_page;
  /// How many these queries have.
  std::int32_t spans;
  /// Where the sequence's rows of `AttentionPlan::partials` start.
  std::int32_t first_partial_row;
  /// A span leaves one partial result for each row, or one for each fixed span in it.
  std::int32_t partials;
  /// Among those.
  std::int32_t own_partial;
  /// The first fixed span in it, or kFixedSpans if none are fixed.
  std::int32_t fixed_span;
};

/// The most queries that one block of the decode kernel takes: the rows of one MMA.
inline constexpr int kDecodeQueries = 16;

/// The queries of a prefill block. Those of one KV head are numbered token by token, so that they share its keys.
inline constexpr int kTileQueries = 128;
/// In the sm80 kernel, larger heads leave shared memory for only half as many.
TAILRACE_HOST_DEVICE constexpr int sm80_tile_queries(int head_dim) {
  return head_dim > 128 ? kTileQueries / 2 : kTileQueries;
}

/// Only the sm80 kernel adds in the decode kernel's order.
inline bool takes_sm90_prefill(const GpuLimits& gpu, const AttentionShape& shape) {
  return gpu.hopper && !shape.numerics.batch_invariant;
}

inline int prefill_tile_queries(const GpuLimits& gpu, const AttentionShape& shape) {
  return takes_sm90_prefill(gpu, shape) ? kTileQueries : sm80_tile_queries(shape.head_dim);
}

/// Where a decoding row's partial results are: the first's row of `AttentionPlan::partials`, and the rows to the next.
struct PartialRows {
  std::int32_t first;
  std::int32_t stride;
};

struct QueryTile {
  /// Has no rows in an unused entry.
  BatchSequence sequence;
  std::int32_t first_query;
};

/// A step's work lists, which the GPU makes from the batch so that a CUDA graph can serve many steps.
struct AttentionPlan {
  /// [rows, head_dim / 2]: the cosine and sine for each pair that RoPE rotates.
  float2* angles = nullptr;
  /// The same for a second RoPE.
  float2* second_angles = nullptr;
  /// [cache groups, spans_each].
  KeySpan* spans = nullptr;
  int spans_each = 0;
  QueryTile* tiles = nullptr;
  /// [rows, query heads, head_dim + 4]: an unnormalised output, then its largest score and sum of weights.
  float* partials = nullptr;
  /// [decoding rows, query heads]: how many spans have finished. Zero between launches.
  std::int32_t* arrivals = nullptr;
  /// The step's `SharedKeys`.
  SharedTile* shared_tiles = nullptr;
  SharedKeysRoom shared_room;
  /// [decoding rows], if the step has any of those.
  PartialRows* partial_rows = nullptr;
  /// Keys are split into about this many spans, and each sequence may add one for each block of its queries.
  int even_spans = 0;
  int span_count = 0;
  int tile_queries = 0;
  int tile_count = 0;
};

struct DecodeShape {
  int blocks_a_multiprocessor;
  /// The pages that a block fetches ahead.
  int stages;
};

DecodeShape decode_shape(const GpuLimits& gpu, const AttentionShape& shape, const Batch& batch);

/// `plan` with its counts filled in: bounds that follow from the batch's own, whatever the sequences' lengths are.
AttentionPlan with_counts(AttentionPlan plan, const GpuLimits& gpu, const AttentionShape& shape, const Batch& batch);

// These two throw CheckpointError for heads that the kernels do not cover.
AttentionPlan carve_attention_plan(Arena& arena, const GpuLimits& gpu, const Needs& needs);
std::size_t cache_page_bytes(const AttentionShape& shape);

}  // namespace tailrace::cuda
