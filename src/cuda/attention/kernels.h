// The kernels behind `plan_attention` and `attend`, and the layouts that they share.
#pragma once

#include <cstdint>

#include "cuda/attention/page_layout.h"
#include "cuda/libraries.h"
#include "cuda/runtime.h"

namespace tailrace::cuda {

/// Some pages of a one-row sequence, which one block attends over for each KV head.
struct KeySpan {
  /// The sequence, which is also its row; -1 for an unused entry.
  std::int32_t sequence;
  std::int32_t length;
  /// Where the sequence's pages start in `Batch::pages`.
  std::int32_t page_list;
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

/// The query heads that one block of the decode kernel takes: the rows of one tensor-core product.
inline constexpr int kDecodeHeads = 16;

/// The queries of a prefill block. Those of one KV head are numbered token by token, so that they share its keys.
inline constexpr int kTileQueries = 128;

struct QueryTile {
  /// Has no rows in an unused entry.
  BatchSequence sequence;
  std::int32_t first_query;
};

/// A step's work lists, which the card makes from the batch so that a recorded step can be replayed.
struct AttentionPlan {
  /// [rows, head_size / 2]: the cosine and sine for each pair that turns.
  float2* angles = nullptr;
  KeySpan* spans = nullptr;
  QueryTile* tiles = nullptr;
  /// [partials, query heads, head_size + 4]: an unnormalised output, then its largest score and sum of weights.
  float* partials = nullptr;
  /// [sequences, query heads]: how many spans have finished. Zero between launches.
  std::int32_t* arrivals = nullptr;
  /// Keys are cut into about this many spans, and each sequence may add one.
  int even_spans = 0;
  int span_count = 0;
  int tile_count = 0;
};

struct AttentionCall {
  AttentionShape shape;
  Batch batch;
  Rope rope;
  AttentionPlan plan;
  void* qkv = nullptr;
  /// One layer: [page, KV head], each a CardPage.
  std::byte* cache = nullptr;
  /// The same in 16 bits, for prompts: the cache itself, or room to restore the pages that they read.
  std::byte* wide_cache = nullptr;
  void* output = nullptr;
  /// The weights of `rope.norms`.
  const float* query_norm = nullptr;
  const float* key_norm = nullptr;

  TAILRACE_HOST_DEVICE int group() const { return shape.query_heads / shape.kv_heads; }
  int query_tiles() const { return plan.tile_count * shape.kv_heads; }

  /// Whether the kernels for prompts can prepare their queries as they load them. If not, `write_prefill_cache` does.
  TAILRACE_HOST_DEVICE bool has_simple_queries() const {
    return rope.pairing == RopePairing::half_split && rope.dimensions % 16 == 0 && query_norm == nullptr &&
           shape.numerics.cache_bits == 16;
  }

  /// The earliest token that `token` attends to.
  TAILRACE_HOST_DEVICE int window_start(int token) const {
    return shape.window == 0 || token < shape.window ? 0 : token + 1 - shape.window;
  }
  TAILRACE_HOST_DEVICE int first_page_seen(int token) const { return window_start(token) / kPageTokens; }

  TAILRACE_HOST_DEVICE std::byte* page(std::byte* layer, CardPage layout, int pool_page, int kv_head) const {
    return layer + (static_cast<std::size_t>(pool_page) * shape.kv_heads + kv_head) * layout.bytes();
  }
};

/// The arguments of `attend_tiles`. Here an image's tile is called a picture, as a tile is of queries.
struct PictureAttentionCall {
  Rows qkv;
  Rows output;
  int tokens = 0;
  int heads = 0;

  int head_size() const { return output.width / heads; }
  int pictures() const { return qkv.count / tokens; }
  TAILRACE_HOST_DEVICE int tiles_each() const { return ceil_div(tokens, kTileQueries); }
  int query_tiles() const { return pictures() * heads * tiles_each(); }
};

/// Needs only the call's shape, batch, rope and plan.
void make_attention_plan(Launcher& launcher, const AttentionCall& call);

/// All of `attend` for the one-row sequences. A block fetches `stages` pages ahead.
void attend_decode(Launcher& launcher, const AttentionCall& call, int stages);

/// For the other sequences: turns their keys and caches them with their values, which are zero to the page's end.
/// Then fills `wide_cache`, if that is not the cache.
void write_prefill_cache(Launcher& launcher, const AttentionCall& call);
void attend_prefill_sm80(Launcher& launcher, const AttentionCall& call);
void attend_prefill_sm90(Launcher& launcher, BoxDescriber& describer, const AttentionCall& call, int cache_pages);

void attend_pictures_sm80(Launcher& launcher, const PictureAttentionCall& call);
void attend_pictures_sm90(Launcher& launcher, BoxDescriber& describer, const PictureAttentionCall& call);

}  // namespace tailrace::cuda
