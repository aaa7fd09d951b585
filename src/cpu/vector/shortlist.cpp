#include "cpu/vector/shortlist.h"

#include <algorithm>
#include <functional>
#include <limits>

#include "device/shortlist.h"

namespace tailrace::cpu {
namespace {

/// Tokens are dealt into hands of this many, and the bar is set among the hands' best.
constexpr int kHandTokens = 16;
constexpr int kTaskTokens = 8192;

/// A bar that `length` of the scores reach, and seldom many more.
float bar_for(const float* scores, int count, int length, float* best) {
  const int hands = count / kHandTokens;
  std::fill_n(best, hands, -std::numeric_limits<float>::infinity());
  for (int round = 0; round < kHandTokens; ++round, scores += hands) {
    // This order of arguments leaves out a NaN.
    for (int hand = 0; hand < hands; ++hand) best[hand] = std::max(best[hand], scores[hand]);
  }
  std::nth_element(best, best + length - 1, best + hands, std::greater());
  return best[length - 1];
}

/// From the first row that `is_wanted` to the last, as the first and a count.
std::pair<int, int> span_of(int rows, const std::function<bool(int)>& is_wanted) {
  int first = 0;
  while (first < rows && !is_wanted(first)) ++first;
  while (rows > first && !is_wanted(rows - 1)) --rows;
  return {first, rows - first};
}

}  // namespace

int Shortlist::length(int reads_best, int outputs) {
  constexpr int kMostRead = 128;
  if (reads_best <= 0 || reads_best > kMostRead) return 0;
  const int wanted = shortlist_length(reads_best);
  return 2 * wanted * kHandTokens <= outputs ? wanted : 0;
}

// For each row: its rough logits, its staged input and its bar.
ScratchSize Shortlist::scratch_size(const Matrix& head, int rows) {
  return {(Linear::staging_floats(head) + head.outputs() + 1) * rows,
          static_cast<std::size_t>(head.outputs() / kHandTokens)};
}

ScratchSize Shortlist::scratch_size(const StepLimits& limits) {
  ScratchSize most;
  for (const MatrixUse& use : limits.matrices) {
    if (applies(static_cast<const BlockedMatrix&>(*use.matrix))) most.cover(scratch_size(*use.matrix, use.rows));
  }
  return most;
}

void Shortlist::run(const Rows& input, const BlockedMatrix& head, const Rows& logits, const LinearOptions& options) {
  const int outputs = head.outputs();
  const auto length_of = [&](int row) { return length(options.samples[row].reads_best, outputs); };
  const auto [first_whole, whole] = span_of(input.count, [&](int row) { return length_of(row) == 0; });
  linear_.run(input.slice(first_whole, whole), head, logits.slice(first_whole, whole), options);

  const std::pair listed = span_of(input.count, [&](int row) { return length_of(row) > 0; });
  const int first = listed.first;
  const int count = listed.second;
  scratch_.check_holds(scratch_size(head, count), "head", count);
  const Rows staged{scratch_.shared(), DType::f32, count, static_cast<int>(Linear::staging_floats(head))};
  const Rows rough{row_of(staged, count), DType::f32, count, outputs};
  float* bars = row_of(rough, count);
  linear_.run_nibbles(input.slice(first, count), head, rough, options);
  pool_.for_each(count, [&](int row, int thread) {
    if (length_of(first + row) == 0) return;
    linear_.stage(row_of(input, first + row), options.norm, head, row_of(staged, row));
    bars[row] = bar_for(row_of(rough, row), outputs, length_of(first + row), scratch_.of_thread(thread));
  });

  const int parts = ceil_div(outputs, kTaskTokens);
  pool_.for_each(count * parts, [&](int task, int /*thread*/) {
    const int row = task / parts;
    if (length_of(first + row) == 0) return;
    const float* scores = row_of(rough, row);
    const float bar = bars[row];
    float* exact = row_of(logits, first + row);
    const int start = task % parts * kTaskTokens;
    const int end = std::min(outputs, start + kTaskTokens);
    std::fill(exact + start, exact + end, std::numeric_limits<float>::lowest());
    for (int token = start; token < end; ++token) {
      // A NaN passes, so that the sampler sees the fault.
      if (scores[token] < bar) continue;
      exact[token] =
          head.dense_kernels().multiply_one(head.dense_weights({token, 1}), row_of(staged, row)) + head.biases()[token];
    }
  });
}

}  // namespace tailrace::cpu
