#include "cpu/vector/attention.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "cpu/rope.h"

namespace tailrace::cpu {
namespace {

/// These many queries share each fetch of a page.
constexpr int kMostQueriesARun = 8 * kTileRows;

template <typename Body>
void for_each_row(ThreadPool& pool, int rows, const Body& body) {
  // Neighbouring tokens' keys share cache lines.
  constexpr int kTaskRows = 16;
  pool.for_each(ceil_div(rows, kTaskRows), [&](int task, int /*thread*/) {
    for (int row = task * kTaskRows; row < std::min(rows, (task + 1) * kTaskRows); ++row) body(row);
  });
}

}  // namespace

struct Attention::Call {
  const Rows& qkv;
  const Batch& batch;
  const PagePool& cache;
  int layer;
  const Rope& rope;
  const Rows& output;

  float* head_of(const Rows& rows, int row, std::ptrdiff_t head) const {
    return row_of(rows, row) + head * cache.shape().head_size;
  }
};

ScratchSize Attention::scratch_size(const AttentionShape& shape, int rows) {
  // Each row's turns; and for a thread, a run's queries and sums.
  const std::size_t head = PagePool::padded_head_size(shape);
  return {head * rows, head * kMostQueriesARun * 2};
}

float* Attention::turns_of(int row, const Rope& rope) const {
  return scratch_.shared() + static_cast<std::size_t>(row) * rope.dimensions;
}

void Attention::plan(const Batch& batch, const AttentionShape& shape, const Rope& rope) {
  scratch_.check_holds(scratch_size(shape, batch.row_count), "attention", batch.row_count);
  for_each_row(pool_, batch.row_count, [&](int row) { compute_turns(rope, batch, row, turns_of(row, rope)); });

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

void Attention::run(const Rows& qkv, const Batch& batch, const PagePool& cache, int layer, const Rope& rope,
                    const Rows& output) {
  if (batch.row_count == 0) return;
  const Call call{qkv, batch, cache, layer, rope, output};
  const int kv_heads = cache.shape().kv_heads;
  for_each_row(pool_, batch.row_count, [&](int row) { store_row(call, row); });
  const auto run_count = static_cast<int>(runs_.size());
  pool_.for_each(run_count * kv_heads, [&](int task, int thread) {
    attend_run(call, runs_[task % run_count], task / run_count, scratch_.of_thread(thread));
  });
}

void Attention::store_row(const Call& call, int row) const {
  const BatchSequence& sequence = call.batch.sequences[call.batch.rows[row].sequence];
  if (sequence.length == 0) return;
  const AttentionShape& shape = call.cache.shape();
  const int token = token_index(sequence, row);
  const int page = page_of(call.batch, sequence, token);
  const std::size_t place = token % kPageTokens;
  for (int kv_head = 0; kv_head < shape.kv_heads; ++kv_head) {
    float* key = call.head_of(call.qkv, row, shape.query_heads + kv_head);
    turn_head(call.rope, turns_of(row, call.rope), key);
    float* keys = call.cache.keys(page, call.layer, kv_head);
    for (std::ptrdiff_t i = 0; i < shape.head_size; ++i) keys[i * kPageTokens + place] = key[i];
    std::copy_n(call.head_of(call.qkv, row, shape.query_heads + shape.kv_heads + kv_head), shape.head_size,
                call.cache.values(page, call.layer, kv_head) + place * PagePool::padded_head_size(shape));
  }
}

void Attention::attend_run(const Call& call, const QueryRun& run, int kv_head, float* scratch) const {
  const AttentionShape& shape = call.cache.shape();
  const BatchSequence& sequence = call.batch.sequences[run.sequence];
  const int group = shape.query_heads / shape.kv_heads;
  const auto row_of_query = [&](int query) { return sequence.first_row + (run.first + query) / group; };
  const auto head_in = [&](const Rows& rows, int query) {
    return call.head_of(rows, row_of_query(query), kv_head * group + (run.first + query) % group);
  };
  const std::size_t stride = PagePool::padded_head_size(shape);
  float* queries = scratch;
  float* sums = scratch + stride * kMostQueriesARun;
  std::array<SoftmaxState, kMostQueriesARun> states;

  const float scale = 1 / std::sqrt(static_cast<float>(shape.head_size));
  for (int query = 0; query < run.count; ++query) {
    const float* given = head_in(call.qkv, query);
    std::transform(given, given + shape.head_size, queries + query * stride, [=](float x) { return x * scale; });
    turn_head(call.rope, turns_of(row_of_query(query), call.rope), queries + query * stride);
    states[query] = {.visible = token_index(sequence, row_of_query(query)) + 1, .largest = -INFINITY, .mass = 0};
  }
  std::fill_n(sums, stride * run.count, 0.0F);

  for (int token = 0; token < states[run.count - 1].visible; token += kPageTokens) {
    const int page = page_of(call.batch, sequence, token);
    kernels_.attend_page({.count = run.count,
                          .head_size = shape.head_size,
                          .padded_head_size = static_cast<int>(stride),
                          .queries = queries,
                          .states = states.data(),
                          .sums = sums,
                          .first_token = token,
                          .keys = call.cache.keys(page, call.layer, kv_head),
                          .values = call.cache.values(page, call.layer, kv_head)});
  }

  for (int query = 0; query < run.count; ++query) {
    const float share = sequence.length == 0 ? 0 : 1 / states[query].mass;
    const float* sum = sums + query * stride;
    std::transform(sum, sum + shape.head_size, head_in(call.output, query), [=](float x) { return x * share; });
  }
}

}  // namespace tailrace::cpu
