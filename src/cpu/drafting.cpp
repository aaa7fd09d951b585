#include "cpu/drafting.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <span>
#include <vector>

#include "cpu/memory.h"
#include "cpu/weights.h"

namespace tailrace::cpu {
namespace {

/// Fills `listed` with the best logits and their columns, best first and of equals the lowest column.
void list_best_columns(std::span<const float> logits, std::span<TokenLogprob> listed) {
  const auto is_better = [](const TokenLogprob& one, const TokenLogprob& other) {
    return one.logprob > other.logprob || (one.logprob == other.logprob && one.token < other.token);
  };
  for (int column = 0; column < std::ssize(logits); ++column) {
    const TokenLogprob entry{column,
                             std::isnan(logits[column]) ? -std::numeric_limits<float>::infinity() : logits[column]};
    if (column < std::ssize(listed)) {
      listed[column] = entry;
      std::push_heap(listed.begin(), listed.begin() + column + 1, is_better);
    } else if (is_better(entry, listed.front())) {
      std::ranges::pop_heap(listed, is_better);
      listed.back() = entry;
      std::ranges::push_heap(listed, is_better);
    }
  }
  std::ranges::sort_heap(listed, is_better);
}

void add_selector_terms(const DraftChoice& choice, int row, std::int32_t before, std::span<TokenLogprob> listed) {
  const int rank = choice.predecessors->inputs();
  std::vector<float> predecessor(rank);
  std::vector<float> successor(rank);
  static_cast<const MappedMatrix*>(choice.predecessors)->read_weights(before, predecessor.data());
  for (int i = 0; choice.gates.count > 0 && i < rank; ++i) predecessor[i] *= row_of(choice.gates, row)[i];
  for (TokenLogprob& entry : listed) {
    static_cast<const MappedMatrix*>(choice.successors)->read_weights(entry.token, successor.data());
    for (int i = 0; i < rank; ++i) entry.logprob += predecessor[i] * successor[i];
  }
}

}  // namespace

void HostDraftOps::place_columns(const Rows& input, const Rows& output, int first_column) {
  for (int row = 0; row < input.count; ++row) {
    std::copy_n(row_of(input, row), input.width, row_of(output, row) + first_column);
  }
}

void HostDraftOps::shift_tokens(const Batch& batch, const SlotStep& step, BatchRow* rows) {
  for (int row = 0; row < batch.row_count; ++row) rows[row] = shifted_row(batch, step, row);
}

void HostDraftOps::begin_pass(const Batch& batch, const SlotStep& step, const DraftPass& pass) {
  for (int index = 0; index < batch.sequence_count; ++index) {
    for (int entry = 0; entry < kDraftRowWidth; ++entry) begin_pass_entry(batch, step, pass, index, entry);
  }
}

void HostDraftOps::convolve(const Rows& input, const Convolution& convolution, const Rows& output) {
  const std::ptrdiff_t width = input.width;
  pool().for_each(input.count, [&](int row, int /*thread*/) {
    float* sums = row_of(output, row);
    if (!convolution.accumulate) std::fill_n(sums, width, 0.0F);
    for (int tap = 0; tap < convolution.taps && tap <= row % convolution.block_rows; ++tap) {
      const int kernel = convolution.side * convolution.taps + tap;
      const float* base = values_of(*convolution.base) + kernel * width;
      const float* own = row_of(convolution.coefficients, row) + kernel * width / convolution.group_size;
      const float* values = row_of(input, row - tap);
      for (int i = 0; i < width; ++i) sums[i] += (base[i] + own[i / convolution.group_size]) * values[i];
    }
  });
}

void HostDraftOps::choose(const SlotStep& step, const DraftChoice& choice) {
  const auto listed_of = [&](int row) {
    return std::span(choice.listed + std::ptrdiff_t{row} * kMaxCandidates, choice.candidates);
  };
  pool().for_each(choice.logits.count, [&](int row, int /*thread*/) {
    list_best_columns({row_of(choice.logits, row), static_cast<std::size_t>(choice.logits.width)}, listed_of(row));
  });
  for (int index = 0; index < choice.logits.count / choice.rows_each; ++index) {
    const SlotUse& use = step.uses[index];
    if (use.has_draft_pages == 0) continue;
    const Slot& slot = step.outcomes[index];
    const SampleRow& sample = step.samples[use.first_draw];
    float* drafts = choice.drafts + std::ptrdiff_t{index} * kDraftRowWidth;
    for (int draft = choice.first; draft < choice.first + choice.count; ++draft) {
      const int row = (index + 1) * choice.rows_each - choice.count + draft - choice.first;
      const std::span<TokenLogprob> listed = listed_of(row);
      const std::int32_t before = draft == 0 ? slot.tokens[0] : static_cast<std::int32_t>(drafts[draft - 1]);
      if (choice.predecessors != nullptr) add_selector_terms(choice, row, before, listed);
      for (TokenLogprob& entry : listed) {
        if (choice.column_tokens != nullptr) entry.token = choice.column_tokens[entry.token];
      }
      TokenLogprob best{listed.front().token, -std::numeric_limits<float>::infinity()};
      for (int entry = 0; entry < choice.candidates; ++entry) {
        const float score =
            draft_score(listed.data(), choice.candidates, entry, sample, sample.draw + slot.gained + draft);
        if (score > best.logprob) best = {listed[entry].token, score};
      }
      drafts[draft] = static_cast<float>(best.token);
    }
  }
}

void HostDraftOps::adopt(const SlotStep& step, const Rows& drafts, int count, int overruling_match) {
  for (int index = 0; index < drafts.count; ++index) {
    adopt_drafts(step, row_of(drafts, 0), count, overruling_match, index);
  }
}

}  // namespace tailrace::cpu
