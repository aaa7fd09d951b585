#include "engine/speculation/forecast.h"

#include <algorithm>

namespace tailrace {
namespace {

// A right draft lengthens look-up's match, so one table by length serves every draft. Its first guesses are the rates
// in conversations and in an agent's replies.
constexpr std::array kLeastMatches = {0, 1, 2, 3, 4, 6, 8, 12, kLongestMatch};
constexpr std::array kUsualChances = {0.12F, 0.27F, 0.43F, 0.56F, 0.66F, 0.75F, 0.82F, 0.87F, 0.96F};
constexpr float kUsualLearnedChance = 0.75F;
/// A first guess counts as this many trials.
constexpr float kPriorTrials = 4;
constexpr float kKeptATrial = 0.98F;
/// While a drafter sits out, its record fades, so that it is tried again now and then.
constexpr float kKeptAStep = 0.995F;
constexpr float kFreshShare = 0.08F;

std::size_t class_of(int match) { return std::ranges::upper_bound(kLeastMatches, match) - kLeastMatches.begin() - 1; }

}  // namespace

void DraftForecast::Rate::add(bool is_right) {
  right = right * kKeptATrial + (is_right ? 1.0F : 0.0F);
  trials = trials * kKeptATrial + 1;
}

float DraftForecast::Rate::given(float prior) const { return (right + kPriorTrials * prior) / (trials + kPriorTrials); }

DraftForecast::DraftForecast(int learned_drafts) : learned_drafts_(learned_drafts) {
  static_assert(kLeastMatches.size() == kMatchClasses);
  fresh_ = odds_of(1);
}

float DraftForecast::chance(int match, int draft) const {
  if (match == kLearnedDrafts) return draft < learned_drafts_ ? by_learned_draft_[draft].given(kUsualLearnedChance) : 0;
  const std::size_t index = class_of(match + draft);
  return by_match_[index].given(kUsualChances[index]);
}

DraftOdds DraftForecast::odds_of(int match) const {
  DraftOdds odds{};
  float so_far = 1;
  for (int draft = 0; draft < kMaxDrafts; ++draft) odds[draft] = so_far *= chance(match, draft);
  return odds;
}

void DraftForecast::observe(const Slot& outcome) {
  const bool was_learned = slot_.match == kLearnedDrafts;
  const int drafts = slot_.gained == 0 ? 0 : was_learned ? learned_drafts_ : kMaxDrafts;
  bool is_right = true;
  for (int draft = 0; draft < std::min(outcome.gained, drafts); ++draft) {
    is_right = draft + 1 < outcome.gained || slot_.tokens[1 + draft] == outcome.tokens[0];
    (was_learned ? by_learned_draft_[draft] : by_match_[class_of(slot_.match + draft)]).add(is_right);
  }
  for (int draft = 0; !was_learned && draft < learned_drafts_; ++draft) {
    by_learned_draft_[draft].right *= kKeptAStep;
    by_learned_draft_[draft].trials *= kKeptAStep;
  }
  slot_ = outcome;
  if (is_right || slot_.match == kLearnedDrafts) return;
  const DraftOdds odds = known();
  for (int draft = 0; draft < kMaxDrafts; ++draft) fresh_[draft] += kFreshShare * (odds[draft] - fresh_[draft]);
}

// The match goes on if all the step's tokens follow it. Otherwise the drafts start afresh.
DraftOdds DraftForecast::after(int rows, bool runs_drafter) const {
  DraftOdds odds = runs_drafter ? odds_of(kLearnedDrafts) : fresh_;
  if (slot_.match == kLearnedDrafts) return odds;
  float goes_on = 1;
  for (int row = 0; row < rows; ++row) goes_on *= chance(slot_.match, row);
  const DraftOdds continued = odds_of(slot_.match + rows);
  for (int draft = 0; draft < kMaxDrafts; ++draft) odds[draft] += goes_on * (continued[draft] - odds[draft]);
  return odds;
}

}  // namespace tailrace
