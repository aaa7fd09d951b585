#include "cpu/vector/tile_attention.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "cpu/kv_cache.h"

namespace tailrace::cpu {
namespace {

/// These many queries share the cost of laying a page out.
constexpr int kMostQueries = 64 * kTileRows;
constexpr int kLargestHead = 256;

}  // namespace

// The queries, their sums, and a page of keys and of values.
ScratchSize TileAttention::scratch_size() { return {0, std::size_t{kLargestHead} * 2 * (kMostQueries + kPageTokens)}; }

void TileAttention::run(const Rows& qkv, int tokens, int heads, const Rows& output) {
  if (qkv.count == 0) return;
  const int head_size = output.width / heads;
  if (head_size > kLargestHead) {
    throw DeviceError(concat("The vision tower's heads have ", head_size, " dimensions, but the ", kernels_.name,
                             " kernels take up to ", kLargestHead, ". Set TAILRACE_KERNELS=plain to run it."));
  }
  scratch_.check_holds(scratch_size(), "attention", qkv.count);
  const int run_length = round_up(ceil_div(tokens, ceil_div(tokens, kMostQueries)), kTileRows);
  const int runs = ceil_div(tokens, run_length);
  pool_.for_each(qkv.count / tokens * heads * runs, [&](int task, int thread) {
    const int first_row = task / (heads * runs) * tokens;
    const int first = task % runs * run_length;
    attend({.qkv = qkv.slice(first_row, tokens),
            .output = output.slice(first_row, tokens),
            .head_size = head_size,
            .head = task / runs % heads,
            .first = first,
            .count = std::min(run_length, tokens - first)},
           scratch_.of_thread(thread));
  });
}

void TileAttention::attend(const Task& task, float* scratch) const {
  const int tokens = task.qkv.count;
  const std::ptrdiff_t size = task.head_size;
  const std::size_t stride = round_up(size, kHeadPadding);
  float* queries = scratch;
  float* sums = queries + stride * task.count;
  float* keys = sums + stride * task.count;
  float* values = keys + stride * kPageTokens;
  std::fill(sums, values + stride * kPageTokens, 0.0F);
  std::array<SoftmaxState, kMostQueries> states;
  states.fill({.visible = tokens, .largest = -INFINITY, .mass = 0});
  const auto head_in = [&](const Rows& rows, int token) { return row_of(rows, token) + task.head * size; };

  const float scale = 1 / std::sqrt(static_cast<float>(size));
  for (int query = 0; query < task.count; ++query) {
    const float* given = head_in(task.qkv, task.first + query);
    std::transform(given, given + size, queries + query * stride, [=](float x) { return x * scale; });
  }

  for (int first = 0; first < tokens; first += kPageTokens) {
    for (int place = 0; place < std::min(kPageTokens, tokens - first); ++place) {
      const float* key = head_in(task.qkv, first + place) + task.output.width;
      for (std::ptrdiff_t i = 0; i < size; ++i) keys[i * kPageTokens + place] = key[i];
      std::copy_n(key + task.output.width, size, values + place * stride);
    }
    kernels_.attend_page({.count = task.count,
                          .head_size = task.head_size,
                          .padded_head_size = static_cast<int>(stride),
                          .queries = queries,
                          .states = states.data(),
                          .sums = sums,
                          .first_token = first,
                          .keys = keys,
                          .values = values});
  }

  for (int query = 0; query < task.count; ++query) {
    const float share = 1 / states[query].mass;
    const float* sum = sums + query * stride;
    std::transform(sum, sum + size, head_in(task.output, task.first + query), [=](float x) { return x * share; });
  }
}

}  // namespace tailrace::cpu
