#include "engine/speculation/budget.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <utility>

#include "layers/drafter/drafter.h"

namespace tailrace {
namespace {

/// No device has rows so cheap that a less likely draft pays.
constexpr float kLeastChance = 0.01F;
constexpr float kChanceWorthPreparing = 0.1F;
/// The model of costs is no more exact than this.
constexpr double kLeastGain = 1.02;

}  // namespace

DraftBudget::DraftBudget(const Model& model, const DeviceSizes& device, bool is_fixed)
    : costs_(model, device.traits()), is_fixed_(is_fixed), trusts_timings_(device.traits().isolates_rows) {
  if (model.drafter) {
    learned_drafts_ = model.drafter->drafts;
    drafting_sequences_ = most_drafting_sequences(*model.drafter);
  }
  for (int rows = 0; rows <= kMaxDraftRows; ++rows) {
    gemm_costs_.push_back(costs_.gemms(device.padded_decode_count(std::max(rows, 1))));
  }
}

int DraftBudget::worth_preparing(const DraftOdds& odds) const {
  if (is_fixed_) return kMaxDrafts;
  return static_cast<int>(std::ranges::count_if(odds, [](float chance) { return chance >= kChanceWorthPreparing; }));
}

std::size_t DraftBudget::size_class(int rows) {
  return std::ranges::lower_bound(kRowCounts, rows) - kRowCounts.begin();
}

template <typename OddsOf>
DraftBudget::Choice DraftBudget::choose(std::span<const DraftOffer> offers, const OddsOf& odds_of, double more_cost) {
  const int sequences = static_cast<int>(offers.size());
  candidates_.clear();
  for (int index = 0; index < sequences; ++index) {
    more_cost += costs_.first_attention(offers[index].length);
    const DraftOdds odds = odds_of(index);
    for (int draft = 0; draft < offers[index].most && odds[draft] >= kLeastChance; ++draft) {
      candidates_.push_back({odds[draft], index});
    }
  }
  std::ranges::stable_sort(candidates_, std::greater(), &Candidate::chance);
  const auto cost_of = [&](int rows) { return (gemm_costs_[rows] + more_cost) * std::exp(paces_[size_class(rows)]); };

  Choice next{static_cast<double>(sequences), cost_of(sequences)};
  Choice best = next;
  const double least_rate = kLeastGain * best.rate();
  for (const int rows : kRowCounts) {
    if (rows <= sequences || next.drafts == std::ssize(candidates_)) continue;
    for (; next.drafts < std::min<std::ptrdiff_t>(rows - sequences, std::ssize(candidates_)); ++next.drafts) {
      next.tokens += candidates_[next.drafts].chance;
      more_cost += costs_.further_attention(offers[candidates_[next.drafts].offer].length);
    }
    next.cost = cost_of(sequences + next.drafts);
    if (next.rate() > std::max(best.rate(), least_rate)) best = next;
  }
  return best;
}

bool DraftBudget::share_out(std::span<DraftOffer> offers, std::span<const DraftForecast* const> forecasts,
                            bool drafter_is_running) {
  const int sequences = static_cast<int>(offers.size());
  if (sequences >= kMaxDraftRows) return false;
  if (is_fixed_) {
    const int most = std::min(kMaxDraftRows / sequences - 1, learned_drafts_ > 0 ? learned_drafts_ : kMaxDrafts);
    for (DraftOffer& offer : offers) offer.drafts = std::min(offer.most, most);
    return sequences <= drafting_sequences_;
  }
  const auto odds_now = [&](int index) {
    const int ahead = offers[index].rows_ahead;
    return ahead > 0 ? forecasts[index]->after(ahead, drafter_is_running) : forecasts[index]->known();
  };
  const double drafter_cost = sequences <= drafting_sequences_ ? costs_.drafter(sequences) : 0;
  const int drafts = choose(offers, odds_now, drafter_is_running ? drafter_cost : 0).drafts;
  for (const Candidate& candidate : std::span(candidates_).first(drafts)) ++offers[candidate.offer].drafts;
  if (sequences > drafting_sequences_) return false;

  const auto next_rate = [&](bool runs_drafter) {
    const auto odds_next = [&](int index) {
      return forecasts[index]->after(offers[index].rows_ahead + 1 + offers[index].drafts, runs_drafter);
    };
    return choose(offers, odds_next, runs_drafter ? drafter_cost : 0).rate();
  };
  return next_rate(true) > next_rate(false);
}

// A step's pace says most about its own size. The others follow it a little, so that one slow step bars none for good.
void DraftBudget::record_time(const StepPlan& plan, double seconds) {
  constexpr double kOwnShare = 0.2;
  constexpr double kOthersShare = 0.01;
  constexpr double kLargestSurprise = 0.5;
  const int rows = static_cast<int>(plan.tokens.size());
  if (!trusts_timings_ || rows > kMaxDraftRows || seconds <= 0) return;
  double cost = gemm_costs_[rows] + (plan.runs_drafter ? costs_.drafter(static_cast<int>(plan.chunks.size())) : 0);
  for (const Chunk& chunk : plan.chunks) {
    cost += costs_.first_attention(chunk.start) + chunk.drafts * costs_.further_attention(chunk.start);
  }
  const double pace = std::log(seconds / cost);
  if (!std::exchange(has_timings_, true)) paces_.fill(pace);
  double& own = paces_[size_class(rows)];
  const double surprise = std::clamp(pace - own, -kLargestSurprise, kLargestSurprise);
  // Half of a change is taken to be the whole machine's.
  for (double& other : paces_) other += kOwnShare / 2 * surprise + kOthersShare * (own - other);
  own += kOwnShare / 2 * surprise;
}

}  // namespace tailrace
