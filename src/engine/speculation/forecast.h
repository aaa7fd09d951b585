#pragma once

#include <array>

#include "device/speculation.h"

namespace tailrace {

/// For each draft, the chance that it and all before it are right.
using DraftOdds = std::array<float, kMaxDrafts>;

/// Learns how often one sequence's drafts are right. Every step tests the first draft that it does not verify against
/// the token that it draws, so this goes on learning while none are verified. It knows of no other sequence, so a
/// request that runs alone is always planned alike.
class DraftForecast {
 public:
  /// `learned_drafts` is how many a learned drafter makes at a time.
  explicit DraftForecast(int learned_drafts);

  void observe(const Slot& outcome);
  /// As of the last outcome.
  const Slot& slot() const { return slot_; }

  /// Of that slot's drafts.
  DraftOdds known() const { return odds_of(slot_.match); }
  /// Of those that a step will leave, which is to verify that slot's with so many `rows`.
  DraftOdds after(int rows, bool runs_drafter) const;

 private:
  /// Recent trials count for more.
  struct Rate {
    float right = 0;
    float trials = 0;

    void add(bool is_right);
    float given(float prior) const;
  };

  static constexpr int kMatchClasses = 9;

  /// The chance that a draft is right if those before it are.
  float chance(int match, int draft) const;
  DraftOdds odds_of(int match) const;

  int learned_drafts_;
  Slot slot_;
  std::array<Rate, kMatchClasses> by_match_{};
  std::array<Rate, kMaxDrafts> by_learned_draft_{};
  /// The usual odds of look-up's drafts after a wrong one.
  DraftOdds fresh_{};
};

}  // namespace tailrace
