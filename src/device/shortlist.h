// What the devices and the engine must agree on about a shortlisted head; see `LinearOptions::samples`.
//
// Beside 4-bit layers, a 16-bit head is a sixth of all that a token reads. So a device keeps a rough copy of it, in 4
// bits, and gives true logits only to the tokens that could be among the k best that a row reads:
//  1. The k tokens that the copy likes best get their true logits. The least of those is the bar, and the true k best
//     all reach it.
//  2. So does every token whose rough logit, plus its margin, reaches the bar, however many that is.
// Tokens that a penalty may move take no part in that: all of them get their true logits.
//
// A weight's rounding error is at most half its group's step. Assuming that these errors are uniform, and independent
// of each other and of the input, a rough logit's error is sub-Gaussian with the variance
//     sum over the groups of step^2 * energy / 12,
// where a group's energy is the sum of its inputs' squares. The margin is 7 standard deviations, which one of the k
// best passes with a probability under exp(-7^2 / 2) = 3e-11. Nothing is assumed of how close the logits are.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "base/arithmetic.h"
#include "device/sampling.h"

namespace tailrace {

/// Times the root of the sum of step^2 * energy: 7 / sqrt(12), and 4% for the kernels' own roundings.
inline constexpr float kMarginSteps = 2.1F;
/// The bar is lowered by this share of the terms that all tokens have in common, for the rounding of f32 sums.
inline constexpr float kSumSlack = 0x1p-14F;

/// The copy holds each row less the mean of this many, which takes a third off the error of real heads.
inline constexpr int kCentreRows = 256;
TAILRACE_HOST_DEVICE constexpr int centre_row(int index, int outputs) {
  return static_cast<int>(std::int64_t{index} * outputs / kCentreRows);
}

/// A smaller head is read whole.
inline constexpr int kLeastShortlistedTokens = 8192;

/// Whether a shortlist serves this row.
TAILRACE_HOST_DEVICE inline bool reads_few(const SampleRow& row) { return row.reads_best > 0 && row.reads_best <= 128; }

/// Whether a GPU gains by shortlisting these rows. Together, rows that read more need most of a real head.
inline bool shortlist_pays(std::span<const SampleRow> rows) {
  constexpr int kMostRead = 800;
  // A penalty's tokens cost about as much as reading this many more.
  constexpr int kPenaltyRead = 50;
  int read = 0;
  for (const SampleRow& row : rows) read += row.reads_best + (row.has_penalty() ? kPenaltyRead : 0);
  return std::ranges::all_of(rows, reads_few) && read <= kMostRead;
}

/// Spoils the rough logits of the tokens that a row's penalties count, so that they set no bar and are rescored. Each
/// of `threads` callers takes a share.
TAILRACE_HOST_DEVICE inline void spoil_penalized(const SampleRow& row, const HeadPart& part, float* rough, int outputs,
                                                 int thread = 0, int threads = 1) {
  if (!row.has_penalty()) return;
  const BatchSequence sequence = part.batch.sequences[row.sequence];
  for (int place = thread; place < sequence.length - row.later_rows; place += threads) {
    const int output = part.batch.history(sequence, place) - part.first_token;
    if (output >= 0 && output < outputs) rough[output] = -INFINITY;
  }
}

/// The outputs of one rank's part of a head that a row may draw. The others neither set the bar nor get true logits.
class Drawable {
 public:
  TAILRACE_HOST_DEVICE Drawable(const SampleRow& row, const HeadPart& part)
      : first_token_(part.first_token),
        end_(row.token_count > 0 ? row.token_count : INT32_MAX),
        mask_(row.mask < 0 ? nullptr : part.masks + std::int64_t{row.mask} * ceil_div(part.vocabulary, 32)) {}

  TAILRACE_HOST_DEVICE bool operator()(int output) const {
    const int token = first_token_ + output;
    return token < end_ && (mask_ == nullptr || (mask_[token / 32] >> (token % 32) & 1U) != 0);
  }

 private:
  int first_token_;
  int end_;
  const std::uint32_t* mask_;
};

}  // namespace tailrace
