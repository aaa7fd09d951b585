#pragma once

#include <array>
#include <span>
#include <vector>

#include "engine/scheduler/step_plan.h"
#include "engine/speculation/forecast.h"
#include "engine/speculation/step_costs.h"

namespace tailrace {

/// Decides how many drafts each sequence has in a step: as many as give the most tokens for the step's time, which may
/// be none.
///
/// On a GPU the count of rows can change a logit's last bits, so costs come from a model and never from a clock. Where
/// it cannot, as on the CPU, timings correct that model.
class DraftBudget {
 public:
  /// With `is_fixed`, all the drafts that fit are verified.
  DraftBudget(const Model& model, const DeviceSizes& device, bool is_fixed);

  /// How many the learned drafter makes at a time, or 0 without one.
  int learned_drafts() const { return learned_drafts_; }
  /// How many of these it may pay to verify, whatever the load.
  int worth_preparing(const DraftOdds& odds) const;

  /// Fills in the offers' `drafts`, and returns whether the drafter should run at the step's end. `drafter_is_running`
  /// tells whether it does so in the step ahead.
  bool share_out(std::span<DraftOffer> offers, std::span<const DraftForecast* const> forecasts,
                 bool drafter_is_running);
  /// Of a step that only decoded.
  void record_time(const StepPlan& plan, double seconds);

 private:
  /// Few counts of rows, so that few CUDA graphs serve them.
  static constexpr std::array kRowCounts = {1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, kMaxDraftRows};

  struct Candidate {
    float chance = 0;
    int offer = 0;
  };

  struct Choice {
    double tokens = 0;
    double cost = 1;
    /// The leading candidates.
    int drafts = 0;

    double rate() const { return tokens / cost; }
  };

  static std::size_t size_class(int rows);
  /// Leaves the drafts in `candidates_`, likeliest first.
  template <typename OddsOf>
  Choice choose(std::span<const DraftOffer> offers, const OddsOf& odds_of, double more_cost);

  StepCosts costs_;
  bool is_fixed_;
  bool trusts_timings_;
  int learned_drafts_ = 0;
  int drafting_sequences_ = 0;
  /// By count of rows, with their padding.
  std::vector<double> gemm_costs_;
  /// By `size_class`: seconds for a unit of cost, as a logarithm.
  std::array<double, kRowCounts.size()> paces_{};
  bool has_timings_ = false;
  std::vector<Candidate> candidates_;
};

}  // namespace tailrace
