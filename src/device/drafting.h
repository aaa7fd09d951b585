#pragma once

#include <cmath>
#include <cstdint>

#include "device/attention.h"
#include "device/speculation.h"
#include "device/weights.h"

namespace tailrace {

/// The most tokens of a row that can become its draft.
inline constexpr int kMaxCandidates = 64;
/// Of the rows in which drafts pass from `choose` to `adopt`. They are f32, so that ranks can add them up.
inline constexpr int kDraftRowWidth = kMaxDrafts + 1;

/// The rows of one pass of a drafter, for each of a step's sequences. Pointers are to device memory.
struct DraftPass {
  int rows_each = 1;
  /// The first row's place in the drafter's cache, less that of the newest token.
  int offset = 0;
  /// The first row's token is this draft, or with -1 the newest token. The drafts are then cleared.
  int draft = -1;
  /// Of the later rows.
  std::int32_t mask_token = 0;
  float* drafts = nullptr;
  BatchRow* rows = nullptr;
  BatchSequence* sequences = nullptr;
  /// For each sequence, the step's row that drew its newest token.
  std::int32_t* last_rows = nullptr;
};

/// y[row] = sum over the taps t of (base[side, t] + coefficients[row, side, t]) * x[row - t], within each block.
struct Convolution {
  /// [2, taps, width].
  const Vector* base = nullptr;
  /// f32 [rows, 2, taps, width / group_size].
  Rows coefficients;
  int side = 0;
  int taps = 0;
  int group_size = 0;
  int block_rows = 0;
  /// Adds to the output, which is then f32. Otherwise it has the activation type.
  bool accumulate = false;
};

/// Each sequence's drafts are chosen in order, each from the best `candidates` logits of its row.
struct DraftChoice {
  /// f32, with `rows_each` rows a sequence. The last `count` give drafts `first` on.
  Rows logits;
  int rows_each = 1;
  int first = 0;
  int count = 1;
  int candidates = kMaxCandidates;
  /// Null, or device memory: the token of each column of the logits.
  const std::int32_t* column_tokens = nullptr;
  /// Null, or dense. A logit gains the dot product of predecessors[token before] * gates[row] and successors[column].
  const Matrix* predecessors = nullptr;
  const Matrix* successors = nullptr;
  /// f32, or empty for ones.
  Rows gates = {};
  /// Scratch memory: kMaxCandidates for each row of the logits.
  TokenLogprob* listed = nullptr;
  float* drafts = nullptr;
};

/// The ops that only learned drafters need. They come after `Device::accept`, and take its arguments.
class DraftOps {
 public:
  virtual ~DraftOps() = default;

  /// Copies the f32 `input` to the columns of `output` from `first_column` on. That has the activation type.
  virtual void place_columns(const Rows& input, const Rows& output, int first_column) = 0;
  /// Copies the batch's rows, each with the token that follows it.
  virtual void shift_tokens(const Batch& batch, const SlotStep& step, BatchRow* rows) = 0;
  /// The cache write of `Device::attend_paged` alone, for rows that have no queries. The cache has 16 bits.
  virtual void write_cache(const Rows& keys_and_values, const Batch& batch, KvCache& cache, const PagedLayer& layer,
                           const Rope& rope) = 0;
  /// A sequence without `SlotUse::has_draft_pages` becomes padding.
  virtual void begin_pass(const Batch& batch, const SlotStep& step, const DraftPass& pass) = 0;
  /// `input` is f32.
  virtual void convolve(const Rows& input, const Convolution& convolution, const Rows& output) = 0;
  virtual void choose(const SlotStep& step, const DraftChoice& choice) = 0;
  /// Puts the first `count` of each row of `drafts` in its sequence's slot and outcome, unless look-up has matched
  /// `overruling_match` tokens.
  virtual void adopt(const SlotStep& step, const Rows& drafts, int count, int overruling_match) = 0;
};

// What the devices share of those ops.

TAILRACE_HOST_DEVICE inline BatchRow shifted_row(const Batch& batch, const SlotStep& step, int index) {
  BatchRow row = batch.rows[index];
  const BatchSequence& sequence = batch.sequences[row.sequence];
  const SlotUse& use = step.uses[row.sequence];
  const int later_rows = sequence.first_row + sequence.rows - 1 - index;
  if (later_rows < use.draws) {
    const std::int32_t drawn = step.chosen[use.first_draw + use.draws - 1 - later_rows].token;
    row.token = drawn < 0 ? 0 : drawn;
  } else {
    row.token = later_rows > 0 ? batch.rows[index + 1].token : use.next_token;
  }
  row.embedding_row = -1;
  return row;
}

/// `entry` is below kDraftRowWidth.
TAILRACE_HOST_DEVICE inline void begin_pass_entry(const Batch& batch, const SlotStep& step, const DraftPass& pass,
                                                  int index, int entry) {
  const SlotUse& use = step.uses[index];
  const Slot& slot = step.outcomes[index];
  BatchSequence sequence = batch.sequences[index];
  const bool drafts = use.has_draft_pages != 0;
  const int last_row = drafts ? sequence.first_row + sequence.rows - use.draws + slot.gained - 1 : 0;
  float* own_drafts = pass.drafts + static_cast<std::ptrdiff_t>(index) * kDraftRowWidth;
  if (pass.draft < 0) own_drafts[entry] = 0;
  if (entry >= pass.rows_each) return;
  BatchRow row{
      .token = pass.mask_token, .position = batch.rows[last_row].position + 1 + pass.offset + entry, .sequence = index};
  if (entry == 0) {
    if (drafts) row.token = pass.draft < 0 ? slot.tokens[0] : static_cast<std::int32_t>(own_drafts[pass.draft]);
    sequence.first_row = index * pass.rows_each;
    sequence.rows = pass.rows_each;
    sequence.length = drafts ? slot.newest + pass.offset + pass.rows_each : 0;
    pass.sequences[index] = sequence;
    pass.last_rows[index] = last_row;
  }
  pass.rows[index * pass.rows_each + entry] = row;
}

/// The candidate of the largest score becomes the draft. It gets the filters and the noise that the sampler will give
/// the target's logits, so a drafter that agrees with its target is right even when that draws at random.
TAILRACE_HOST_DEVICE inline float draft_score(const TokenLogprob* candidates, int count, int index,
                                              const SampleRow& sample, int draw) {
  const float own = candidates[index].logprob;
  if (sample.temperature == 0 || sample.top_k == 1) return own;
  float largest = own;
  for (int other = 0; other < count; ++other) largest = fmaxf(largest, candidates[other].logprob);
  int better = 0;
  float better_mass = 0;
  float mass = 0;
  for (int other = 0; other < count; ++other) {
    const float weight = expf((candidates[other].logprob - largest) / sample.temperature);
    const bool is_better = candidates[other].logprob > own;
    better += is_better ? 1 : 0;
    better_mass += is_better ? weight : 0;
    mass += weight;
  }
  const float score = (own - largest) / sample.temperature;
  const bool is_cut =
      (sample.top_k > 0 && better >= sample.top_k) || better_mass > sample.top_p * mass || expf(score) < sample.min_p;
  return is_cut ? -INFINITY : score + gumbel_noise(sample.seed, draw, candidates[index].token);
}

TAILRACE_HOST_DEVICE inline void adopt_drafts(const SlotStep& step, const float* drafts, int count,
                                              int overruling_match, int index) {
  const SlotUse& use = step.uses[index];
  Slot& outcome = step.outcomes[index];
  if (use.has_draft_pages == 0 || outcome.match >= overruling_match) return;
  Slot& slot = step.slots[use.slot];
  slot.match = outcome.match = kLearnedDrafts;
  for (int draft = 0; draft < count; ++draft) {
    slot.tokens[1 + draft] = outcome.tokens[1 + draft] =
        static_cast<std::int32_t>(drafts[static_cast<std::ptrdiff_t>(index) * kDraftRowWidth + draft]);
  }
}

}  // namespace tailrace
