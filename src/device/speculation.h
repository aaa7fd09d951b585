// A decoding sequence's state lives on the device, in a slot, so that a step can be launched before the host knows how
// many tokens the step ahead of it gains. What the devices share of the two ops on slots is here.
#pragma once

#include <cstdint>

#include "device/batch.h"
#include "device/sampling.h"

namespace tailrace {

/// The most drafts that one step verifies for a sequence.
inline constexpr int kMaxDrafts = 15;
/// The most rows in a step that has drafts, and in a pass of a learned drafter.
inline constexpr int kMaxDraftRows = 256;
/// Look-up compares this many of a sequence's last tokens with those before each earlier place. The best place agrees
/// in the last token, of those the best in the one before, and so on. So the longest match wins, and what lies before
/// it breaks ties. Of equals the latest wins.
inline constexpr int kLongestMatch = 24;
/// A place counts only if it agrees in one of this many. So drafts go on past a token or two that a copy has changed.
inline constexpr int kAnchorTokens = 3;
/// In place of `Slot::match`: a learned drafter made the drafts.
inline constexpr std::int32_t kLearnedDrafts = -1;
/// The tokens of a replayed text that one step may reach.
inline constexpr int kScriptTokens = 2 * kMaxDrafts + 1;

struct Slot {
  /// The place in its sequence of the token drawn last, which has yet to be computed.
  std::int32_t newest = 0;
  /// How many tokens the last step gained.
  std::int32_t gained = 0;
  /// How many of the last tokens agree, without a break, with those at the place that look-up chose.
  std::int32_t match = 0;
  /// The newest token, and then the drafts.
  std::int32_t tokens[kMaxDrafts + 1] = {};  // NOLINT(modernize-avoid-c-arrays): kernels index it.
};

/// What one of a batch's sequences does with its slot.
struct SlotUse {
  std::int32_t slot = 0;
  /// Its last rows draw, and have the outputs from `first_draw` on. With more than one, all but the first are drafts.
  std::int32_t draws = 0;
  std::int32_t first_draw = 0;
  /// If it draws nothing, the token after its rows.
  std::int32_t next_token = 0;
  /// For benchmarks. If not negative, this many drafts count as right, whatever they are.
  std::int32_t imposed = -1;
  /// For benchmarks. If not negative, where its kScriptTokens start in `SlotStep::script`. They replace its draws, and
  /// number kMaxDrafts is that of the first as it was staged.
  std::int32_t script = -1;
  /// Whether its rows' tokens come from the slot. They were then staged as if the step before kept all its drafts.
  std::uint16_t resumes = 0;
  /// Whether it has pages for a learned drafter's rows.
  std::uint16_t has_draft_pages = 0;
};

/// Device memory.
struct SlotStep {
  Slot* slots = nullptr;
  /// These two have an entry for each of the batch's sequences. An outcome is a copy of the slot after a draw.
  const SlotUse* uses = nullptr;
  Slot* outcomes = nullptr;
  /// The batch's own.
  BatchRow* rows = nullptr;
  BatchSequence* sequences = nullptr;
  /// These two have an entry for each of the step's outputs.
  SampleRow* samples = nullptr;
  const TokenLogprob* chosen = nullptr;
  const std::int32_t* script = nullptr;
  bool looks_up = false;
};

/// How many drafts the step before rejected, by which a sequence was staged too long.
TAILRACE_HOST_DEVICE inline int rejected_before(const SlotStep& step, const SlotUse& use,
                                                const BatchSequence& sequence) {
  const int newest = step.slots[use.slot].newest;
  const int rejected = sequence.length - sequence.rows - newest;
  return use.resumes != 0 && newest >= 0 && rejected >= 0 && rejected <= kMaxDrafts ? rejected : 0;
}

/// For one of a sequence's draws.
TAILRACE_HOST_DEVICE inline void begin_draw(const SlotStep& step, const SlotUse& use, const BatchSequence& sequence,
                                            int rejected, int draw) {
  SampleRow& sample = step.samples[use.first_draw + draw];
  if (use.script >= 0) sample.forced_token = step.script[use.script + kMaxDrafts - rejected + draw];
  if (use.resumes == 0) return;
  BatchRow& row = step.rows[sequence.first_row + draw];
  row.token = step.slots[use.slot].tokens[draw];
  row.position -= rejected;
  sample.draw -= rejected;
}

/// Once for a sequence, after its draws.
TAILRACE_HOST_DEVICE inline void begin_sequence(const SlotStep& step, const SlotUse& use, int rejected, int index) {
  BatchSequence& sequence = step.sequences[index];
  sequence.length -= rejected;
  const int kept = use.resumes != 0 ? step.slots[use.slot].gained - 1 : 0;
  if (kept > 0 && kept <= kMaxDrafts && kept <= sequence.length - sequence.rows) sequence.states.replayed = kept;
}

/// Whether a draw follows from the tokens drawn before it, given that those count. One that failed is left to the next
/// step, which has it as its first row, with all that it needs.
TAILRACE_HOST_DEVICE inline bool draw_counts(const SlotStep& step, const SlotUse& use, const BatchSequence& sequence,
                                             int draw) {
  const std::int32_t before = step.chosen[use.first_draw + draw - 1].token;
  if (before < 0 || step.chosen[use.first_draw + draw].token < 0) return false;
  return use.imposed >= 0 ? draw <= use.imposed : before == step.rows[sequence.first_row + draw].token;
}

/// A sequence's tokens once a step has drawn. The newest is not yet in its history.
struct DrawnText {
  const Batch& batch;
  BatchSequence sequence;
  int newest;
  std::int32_t newest_token;

  TAILRACE_HOST_DEVICE DrawnText(const Batch& of, const SlotStep& step, const SlotUse& use, const BatchSequence& own,
                                 int gained)
      : batch(of),
        sequence(own),
        newest(own.length - use.draws + gained),
        newest_token(step.chosen[use.first_draw + gained - 1].token) {
    if (newest_token < 0) newest_token = 0;
  }

  TAILRACE_HOST_DEVICE std::int32_t operator[](int index) const {
    return index == newest ? newest_token : batch.history(sequence, index);
  }

  /// Entry `index` of `Slot::tokens`, for the place `end`. A draft that runs into itself repeats.
  TAILRACE_HOST_DEVICE std::int32_t continuation(int end, int index) const {
    return index == 0 ? newest_token : (*this)[end + 1 + (index - 1) % (newest - end)];
  }
};

}  // namespace tailrace
