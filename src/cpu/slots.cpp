#include "cpu/slots.h"

#include <algorithm>
#include <bit>

namespace tailrace::cpu {
namespace {

/// A bit for each of the text's last tokens, from the top one down: whether it agrees with the token as far before
/// `end`.
std::uint32_t agreement(const DrawnText& text, int end) {
  std::uint32_t bits = 0;
  for (int back = 0; back < std::min(kLongestMatch, end + 1) && (back < kAnchorTokens || bits != 0); ++back) {
    if (text[end - back] == text[text.newest - back]) bits |= 0x80000000U >> back;
  }
  return bits;
}

}  // namespace

void resume_sequence(const SlotStep& step, int index) {
  const SlotUse& use = step.uses[index];
  const BatchSequence& sequence = step.sequences[index];
  const int rejected = rejected_before(step, use, sequence);
  for (int draw = 0; draw < use.draws; ++draw) begin_draw(step, use, sequence, rejected, draw);
  begin_sequence(step, use, rejected, index);
}

void accept_draws(const Batch& batch, const SlotStep& step, int index) {
  const SlotUse& use = step.uses[index];
  if (use.draws == 0) return;
  const BatchSequence& sequence = batch.sequences[index];
  Slot slot{.gained = 1};
  while (slot.gained < use.draws && draw_counts(step, use, sequence, slot.gained)) ++slot.gained;
  const DrawnText text(batch, step, use, sequence, slot.gained);
  slot.newest = text.newest;
  int best_end = text.newest - 1;
  std::uint32_t best = 0;
  for (int end = best_end; step.looks_up && end >= 0 && slot.match < kLongestMatch; --end) {
    const std::uint32_t bits = agreement(text, end);
    if (bits <= best) continue;
    best = bits;
    best_end = end;
    slot.match = std::countl_one(bits);
  }
  for (int entry = 0; entry <= kMaxDrafts; ++entry) slot.tokens[entry] = text.continuation(best_end, entry);
  step.slots[use.slot] = step.outcomes[index] = slot;
}

}  // namespace tailrace::cpu
