#include "cpu/vector/attention.h"

#include <algorithm>
#include <utility>

#include "cpu/rope.h"
#include "cpu/vector/query_run.h"

namespace tailrace::cpu {
namespace {

/// These many queries share each fetch of a page.
constexpr int kMostQueriesARun = 192;

template <typename Body>
void for_each_row(ThreadPool& pool, int rows, const Body& body) {
  // Neighbouring tokens' keys share cache lines.
  constexpr int kTaskRows = 16;
  pool.for_each(ceil_div(rows, kTaskRows), [&](int task, int thread) {
    for (int row = task * kTaskRows; row < std::min(rows, (task + 1) * kTaskRows); ++row) body(row, thread);
  });
}

/// Rounds one token's key and value, which it overwrites, into a quantised page whose blocks have `columns` columns.
void write_quantized_token(const AttentionShape& shape, std::size_t columns, float* key, float* value,
                           std::size_t place, std::byte* page) {
  reinterpret_cast<float*>(page + PageLayout::kKeyScales)[place] = round_to_levels(shape, key);
  reinterpret_cast<float*>(page + PageLayout::kValueScales)[place] = round_to_levels(shape, value);
  const std::size_t width = PageLayout(shape.head_dim).width;
  // `index` counts integers as in a page of 16 bits. A byte's low half is always written before its high half.
  const auto put = [&](const float* head, std::size_t dimension, std::size_t index, std::size_t distance) {
    const int level = std::cmp_less(dimension, shape.head_dim) ? static_cast<int>(head[dimension]) : 0;
    if (shape.numerics.cache_bits == 8) {
      page[PageLayout::kKeys + index] = static_cast<std::byte>(level);
      return;
    }
    // The distance is a power of two.
    std::byte& both = page[PageLayout::kKeys + (index / 2 & ~(distance - 1)) + (index & (distance - 1))];
    const auto nibble = static_cast<std::byte>(level & 15);
    both = (index & distance) == 0 ? nibble : both | nibble << 4U;
  };
  const std::size_t step = 2 * columns;
  const std::size_t keys = place / columns * columns * width + place % columns * 2;
  for (std::size_t i = 0; i < width; ++i) put(key, i, keys + i / 2 * step + i % 2, step);
  for (std::size_t first = 0; first < width; first += columns) {
    const std::size_t values = (width + first) * kPageTokens + place / 2 * step + place % 2;
    for (std::size_t i = 0; i < columns; ++i) put(value, first + i, values + 2 * i, columns);
  }
}

/// The room at the start of a thread's scratch memory for a quantised page to be widened in.
std::size_t widened_floats(const AttentionShape& shape) {
  return shape.numerics.cache_bits < 16 ? PageLayout(shape.head_dim).bytes() / sizeof(float) : 0;
}

ScratchSize attention_scratch(const AttentionShape& shape, int rows) {
  // What is shared is each row's RoPE cosines and sines.
  return {static_cast<std::size_t>(shape.head_dim) * rows,
          widened_floats(shape) + QueryRun::scratch_floats(shape.head_dim, kMostQueriesARun)};
}

}  // namespace

struct Attention::Call {
  const Rows& qkv;
  const Batch& batch;
  const PagePool& cache;
  const PagedLayer& layer;
  const Rope& rope;
  const Rows& output;

  float* head_of(const Rows& rows, int row, std::ptrdiff_t head) const {
    return row_of(rows, row) + head * cache.shape().head_dim;
  }
};

ScratchSize Attention::scratch_size(const Needs& needs) {
  ScratchSize size = attention_scratch(needs.attention, needs.rows * (needs.has_second_rope ? 2 : 1));
  size.cover(attention_scratch(needs.draft_attention, needs.rows));
  return size;
}

void Attention::reserve(const Needs& needs) {
  scratch_ = Scratch(scratch_size(needs), pool_.threads());
  second_angles_ = static_cast<std::size_t>(needs.rows) * needs.attention.head_dim;
}

float* Attention::cos_sin_of(int row, const Rope& rope) const {
  return scratch_.shared() + (rope.is_second ? second_angles_ : 0) + static_cast<std::size_t>(row) * rope.dimensions;
}

void Attention::compute_angles(const Batch& batch, const Rope& rope) {
  for_each_row(pool_, batch.row_count,
               [&](int row, int /*thread*/) { compute_cos_sin(rope, batch, row, cos_sin_of(row, rope)); });
}

void Attention::plan(const Batch& batch, const AttentionShape& shape, const Rope& rope) {
  scratch_.check_holds(attention_scratch(shape, batch.row_count), "attention", batch.row_count);
  compute_angles(batch, rope);

  const int even_share = ceil_div(batch.row_count * shape.query_heads, pool_.threads());
  const int run_length = std::clamp(even_share, 1, kMostQueriesARun);
  runs_.clear();
  // The last queries see the most keys, so they start first.
  for (int sequence = batch.sequence_count - 1; sequence >= 0; --sequence) {
    const int queries = batch.sequences[sequence].rows * (shape.query_heads / shape.kv_heads);
    for (int end = queries; end > 0; end -= run_length) {
      const int count = std::min(end, run_length);
      runs_.push_back({sequence, end - count, count});
    }
  }
}

void Attention::write(const Rows& rows, int query_heads, const Batch& batch, const PagePool& cache,
                      const PagedLayer& layer, const Rope& rope) {
  const Call call{rows, batch, cache, layer, rope, rows};
  for_each_row(pool_, batch.row_count,
               [&](int row, int thread) { store_row(call, row, query_heads, scratch_.of_thread(thread)); });
}

void Attention::run(const Rows& qkv, const Batch& batch, const PagePool& cache, const PagedLayer& layer,
                    const Rope& rope, const Rows& output) {
  if (batch.row_count == 0) return;
  const Call call{qkv, batch, cache, layer, rope, output};
  const int kv_heads = cache.shape().kv_heads;
  write(qkv, cache.shape().query_heads, batch, cache, layer, rope);
  const auto run_count = static_cast<int>(runs_.size());
  pool_.for_each(run_count * kv_heads, [&](int task, int thread) {
    attend_run(call, runs_[task % run_count], task / run_count, scratch_.of_thread(thread));
  });
}

void Attention::store_row(const Call& call, int row, int first_key, float* scratch) const {
  const BatchSequence& sequence = call.batch.sequences[call.batch.rows[row].sequence];
  if (sequence.length == 0) return;
  const AttentionShape& shape = call.cache.shape();
  const int token = token_index(sequence, row);
  const int page = page_of(call.batch, sequence, call.layer, token);
  const HeadRounder rounder(kernels_, shape.head_dim, scratch);
  for (int kv_head = 0; kv_head < shape.kv_heads; ++kv_head) {
    float* key = call.head_of(call.qkv, row, first_key + kv_head);
    float* value = call.head_of(call.qkv, row, first_key + shape.kv_heads + kv_head);
    std::byte* cached = call.cache.head(page, call.layer.layer, kv_head);
    prepare_head(shape, call.rope, call.rope.norms.key, cos_sin_of(row, call.rope), key);
    prepare_value(shape, call.rope, value);
    if (shape.numerics.cache_bits < 16) {
      write_quantized_token(shape, kernels_.block_outputs(), key, value, token % kPageTokens, cached);
    } else {
      rounder.write_token(key, value, token % kPageTokens, cached);
    }
  }
}

void Attention::attend_run(const Call& call, const Queries& run, int kv_head, float* scratch) const {
  const AttentionShape& shape = call.cache.shape();
  const BatchSequence& sequence = call.batch.sequences[run.sequence];
  const int group = shape.query_heads / shape.kv_heads;
  const auto row_of_query = [&](int query) { return sequence.first_row + (run.first + query) / group; };
  const auto head_number = [&](int query) { return kv_head * group + (run.first + query) % group; };
  const auto head_in = [&](const Rows& rows, int query) {
    return call.head_of(rows, row_of_query(query), head_number(query));
  };
  const auto token_of = [&](int query) { return token_index(sequence, row_of_query(query)); };
  const auto visible_to = [&](int query) {
    return keys_seen(call.batch, call.layer, row_of_query(query), token_of(query));
  };
  const auto hidden_from = [&](int query) { return window_start(call.layer.window, token_of(query)); };

  const QueryRun queries(kernels_, shape.head_dim, run.count, scratch + widened_floats(shape));
  for (int query = 0; query < run.count; ++query) {
    float* head = head_in(call.qkv, query);
    prepare_head(shape, call.rope, call.rope.norms.query, cos_sin_of(row_of_query(query), call.rope), head);
    queries.set_query(query, head, visible_to(query), hidden_from(query), call.layer.score_scale);
  }
  const int tokens = visible_to(run.count - 1);
  const auto page_at = [&](int token) {
    const int page = page_of(call.batch, sequence, call.layer, std::min(token, tokens - 1));
    return call.cache.head(page, call.layer.layer, kv_head);
  };
  for (int token = hidden_from(0) / kPageTokens * kPageTokens; token < tokens; token += kPageTokens) {
    queries.visit(page_at(token), token, page_at(token + kPageTokens), shape.numerics.cache_bits,
                  reinterpret_cast<std::byte*>(scratch));
  }
  for (int query = 0; query < run.count; ++query) {
    queries.write_result(query, head_in(call.output, query), sink_of(call.layer, head_number(query)));
  }
}

}  // namespace tailrace::cpu
