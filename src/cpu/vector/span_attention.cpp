#include "cpu/vector/span_attention.h"

#include <algorithm>

#include "cpu/vector/query_run.h"

namespace tailrace::cpu {
namespace {

/// These many queries share the cost of laying a page out.
constexpr int kMostQueries = 1056;
constexpr int kLargestHead = 256;
constexpr std::size_t kPageFloats = PageLayout(kLargestHead).bytes() / sizeof(float);

}  // namespace

ScratchSize SpanAttention::scratch_size() {
  return {0, kPageFloats + QueryRun::scratch_floats(kLargestHead, kMostQueries)};
}

void SpanAttention::run(const Rows& qkv, int tokens, int heads, const Rows& output) {
  if (qkv.count == 0) return;
  const int head_dim = output.width / heads;
  if (head_dim > kLargestHead) {
    throw DeviceError(concat("The vision tower's heads have ", head_dim, " dimensions, but the ", kernels_.name,
                             " kernels take up to ", kLargestHead, ". Set TAILRACE_KERNELS=plain to run it."));
  }
  scratch_.check_holds(scratch_size(), "attention", qkv.count);
  const int least_runs =
      std::max(ceil_div(tokens, kMostQueries), ceil_div(2 * pool_.threads(), qkv.count / tokens * heads));
  const int run_length = round_up(ceil_div(tokens, least_runs), kernels_.tile_rows);
  const int runs = ceil_div(tokens, run_length);
  pool_.for_each(qkv.count / tokens * heads * runs, [&](int task, int thread) {
    const int first_row = task / (heads * runs) * tokens;
    const int first = task % runs * run_length;
    attend({.qkv = qkv.slice(first_row, tokens),
            .output = output.slice(first_row, tokens),
            .head_dim = head_dim,
            .head = task / runs % heads,
            .first = first,
            .count = std::min(run_length, tokens - first)},
           scratch_.of_thread(thread));
  });
}

void SpanAttention::attend(const Task& task, float* scratch) const {
  const int tokens = task.qkv.count;
  const std::ptrdiff_t size = task.head_dim;
  const auto head_in = [&](const Rows& rows, int token) { return row_of(rows, token) + task.head * size; };
  // Rows lie too far apart for the processor to foresee.
  const auto fetching_ahead = [&](const Rows& rows, int token, int column) {
    constexpr int kRowsAhead = 8;
    const float* later = head_in(rows, std::min(token + kRowsAhead, tokens - 1)) + column;
    for (std::ptrdiff_t i = 0; i < size; i += kLineBytes / sizeof(float)) __builtin_prefetch(later + i);
    return head_in(rows, token) + column;
  };
  const int width = task.output.width;
  auto* page = reinterpret_cast<std::byte*>(scratch);
  const QueryRun queries(kernels_, task.head_dim, task.count, scratch + kPageFloats);
  for (int query = 0; query < task.count; ++query) {
    queries.set_query(query, fetching_ahead(task.qkv, task.first + query, 0), tokens);
  }
  for (int first = 0; first < tokens; first += kPageTokens) {
    for (int token = first; token < std::min(first + kPageTokens, tokens); ++token) {
      queries.rounder().write_token(fetching_ahead(task.qkv, token, width), fetching_ahead(task.qkv, token, 2 * width),
                                    token - first, page);
    }
    queries.visit(page, first, page);
  }
  for (int query = 0; query < task.count; ++query) {
    queries.write_result(query, fetching_ahead(task.output, task.first + query, 0));
  }
}

}  // namespace tailrace::cpu
