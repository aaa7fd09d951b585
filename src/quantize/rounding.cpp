#include "quantize/rounding.h"

#include <cmath>
#include <limits>
#include <map>
#include <numeric>

#include "quantize/cholesky.h"

namespace tailrace {
namespace {

constexpr int kPowers = 20;
/// So many outputs, evenly spread, tell the best power as well as all do.
constexpr int kSearchedOutputs = 1024;
/// Factors are bounded so that neither a divided activation nor a divided scale leaves the range of f16.
constexpr double kLeastFactor = 1.0 / 8;
constexpr double kLargestFactor = 64;
/// Of the mean of the moments' diagonal.
constexpr double kDamping = 0.1;
/// Correcting all of the upstream error would fit the calibration text too closely.
constexpr float kCorrection = 0.5F;

template <typename Number>
double mean_of(const std::vector<Number>& values) {
  return std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
}

/// Centred on 0. Empty if no input was ever other than 0.
std::vector<double> log_magnitudes(const std::vector<float>& magnitudes, std::span<const int> ties) {
  const double least = 1e-4 * mean_of(magnitudes);
  if (least <= 0) return {};
  std::map<int, double> tied_sums;
  for (std::size_t input = 0; input < ties.size(); ++input) tied_sums[ties[input]] += magnitudes[input];
  std::vector<double> logs(magnitudes.size());
  for (std::size_t input = 0; input < logs.size(); ++input) {
    logs[input] = std::log(std::max<double>(ties.empty() ? magnitudes[input] : tied_sums[ties[input]], least));
  }
  const double centre = mean_of(logs);
  for (double& value : logs) value -= centre;
  return logs;
}

std::vector<float> factors_at(const std::vector<double>& logs, int step) {
  std::vector<float> factors(logs.size());
  std::ranges::transform(logs, factors.begin(), [step](double value) {
    return static_cast<float>(std::clamp(std::exp(value * step / kPowers), kLeastFactor, kLargestFactor));
  });
  return factors;
}

OwnedPanel some_outputs(Workbench& bench, const Panel& weights) {
  std::vector<std::int32_t> outputs(std::min(weights.columns, kSearchedOutputs));
  for (std::size_t index = 0; index < outputs.size(); ++index) {
    outputs[index] = static_cast<std::int32_t>(index * weights.columns / outputs.size());
  }
  const auto order = bench.upload(outputs);
  OwnedPanel some = bench.panel(weights.rows, static_cast<int>(outputs.size()));
  bench.run(Gather{.from = weights, .to = some, .columns = {order.data()}});
  bench.finish();
  return some;
}

/// The inputs, after scaling, from the least active to the most.
struct Ranking {
  Ranking(Workbench& bench, const Panel& moments, const std::vector<float>& factors) {
    std::vector<float> activity = bench.read(moments.diagonal());
    for (std::size_t input = 0; input < activity.size(); ++input) activity[input] /= factors[input] * factors[input];
    damping = mean_of(activity) > 0 ? static_cast<float>(kDamping * mean_of(activity)) : 1;

    std::vector<std::int32_t> order(activity.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {}, [&](std::int32_t input) { return activity[input]; });
    std::vector<std::int32_t> ranks(order.size());
    std::vector<float> inverses(order.size());
    for (std::size_t rank = 0; rank < order.size(); ++rank) {
      ranks[order[rank]] = static_cast<std::int32_t>(rank);
      inverses[rank] = 1 / factors[order[rank]];
    }
    for (float& value : activity) value += damping;
    importance = bench.upload(activity);
    inputs = bench.upload(order);
    ranks_of_inputs = bench.upload(ranks);
    inverse_factors = bench.upload(inverses);
  }

  /// Takes the statistics of the original inputs to those of the scaled ones, in rank order.
  Choice scaled() const { return {inputs.data(), inverse_factors.data()}; }

  float damping;
  DeviceArray<float> importance;
  DeviceArray<std::int32_t> inputs;
  DeviceArray<std::int32_t> ranks_of_inputs;
  DeviceArray<float> inverse_factors;
};

void correct(Workbench& bench, const Panel& weights, const Panel& factor, const Panel& pull, const Ranking& ranking) {
  const OwnedPanel change = bench.panel(weights.rows, weights.columns);
  const auto strengths = bench.upload(std::vector(weights.rows, kCorrection));
  bench.run(Gather{pull, change, ranking.scaled()});
  solve(bench, factor, change);
  bench.run(Gather{
      .from = change, .to = weights, .rows = {ranking.ranks_of_inputs.data(), strengths.data()}, .accumulate = true});
  bench.finish();
}

}  // namespace

std::vector<float> search_factors(Workbench& bench, const Panel& weights, const Statistics& statistics,
                                  const GroupShape& group, std::span<const int> ties) {
  std::vector<float> best(weights.rows, 1);
  const std::vector<double> logs = log_magnitudes(bench.read(statistics.magnitudes), ties);
  if (logs.empty()) return best;
  bench.run(Mirror{statistics.moments});
  const OwnedPanel searched = some_outputs(bench, weights);
  const OwnedPanel errors = bench.panel(searched.rows, searched.columns);
  const OwnedPanel weighted = bench.panel(searched.rows, searched.columns);
  double least_loss = std::numeric_limits<double>::infinity();
  for (int step = 0; step < kPowers; ++step) {
    std::vector<float> factors = factors_at(logs, step);
    const auto on_device = bench.upload(factors);
    const OwnedPanel losses = bench.zeros(1, searched.columns);
    bench.run(RoundingErrors{searched, on_device.data(), group, errors});
    bench.run(Clear{weighted});
    bench.add_gemm({statistics.moments, errors, weighted});
    bench.run(SumColumns{errors, weighted, losses.data});
    if (const double loss = mean_of(bench.download(losses.data, losses.columns)); loss < least_loss) {
      least_loss = loss;
      best = std::move(factors);
    }
  }
  return best;
}

Grids round_weights(Workbench& bench, const Panel& weights, Statistics statistics, const GroupShape& group,
                    const std::vector<float>& factors) {
  const Ranking ranking(bench, statistics.moments, factors);
  const auto input_factors = bench.upload(factors);
  const OwnedPanel factor = bench.panel(weights.rows, weights.rows);
  bench.run(Gather{weights, weights, {.factors = input_factors.data()}});
  bench.run(Mirror{statistics.moments});
  bench.run(Gather{statistics.moments, factor, ranking.scaled(), ranking.scaled()});
  factor_damped(bench, factor, ranking.damping);
  statistics.moments = {};
  correct(bench, weights, factor, statistics.pull, ranking);

  const int groups = weights.rows / group.size;
  Grids grids{bench.panel(groups, weights.columns), bench.panel(groups, weights.columns)};
  bench.run(ChooseGrids{weights, ranking.importance.data(), group, grids.scales, grids.zeros});

  const Panel carried = statistics.pull;
  bench.run(Clear{carried});
  for (int first = (weights.rows - 1) / kBlockRows * kBlockRows; first >= 0; first -= kBlockRows) {
    const int count = std::min(kBlockRows, weights.rows - first);
    const Panel rows = factor.row_span(first, count);
    const Panel errors = carried.row_span(first, count);
    bench.run(RoundWithFeedback{rows.column_span(first, count), ranking.inputs.data() + first, errors, weights,
                                group.size, grids.scales, grids.zeros});
    if (first > 0) bench.add_gemm({rows.column_span(0, first), errors, carried.row_span(0, first)});
  }
  bench.finish();
  return grids;
}

std::size_t rounding_bytes(std::size_t inputs, std::size_t outputs) {
  return sizeof(float) * inputs * (2 * inputs + 3 * outputs + std::size_t{3} * kSearchedOutputs);
}

}  // namespace tailrace
