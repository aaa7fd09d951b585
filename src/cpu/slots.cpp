#include "cpu/slots.h"

namespace tailrace::cpu {

void begin_sequence(const SlotStep& step, int index) {
  const SlotUse& use = step.uses[index];
  BatchSequence& sequence = step.sequences[index];
  const int rejected = rejected_before(step, use, sequence);
  for (int draw = 0; draw < use.draws; ++draw) begin_draw(step, use, sequence, rejected, draw);
  sequence.length -= rejected;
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
  for (int end = best_end; step.looks_up && end >= 0 && slot.match < kLongestMatch; --end) {
    int match = 0;
    while (match < kLongestMatch && match <= end && text[end - match] == text[text.newest - match]) ++match;
    if (match <= slot.match) continue;
    slot.match = match;
    best_end = end;
  }
  for (int entry = 0; entry <= kMaxDrafts; ++entry) slot.tokens[entry] = text.continuation(best_end, entry);
  step.slots[use.slot] = step.outcomes[index] = slot;
}

}  // namespace tailrace::cpu
