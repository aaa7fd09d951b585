#include "ops/sampling_rules.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>
#include <numeric>

namespace tailrace::ops {
namespace {

constexpr double kDropped = -HUGE_VAL;

std::vector<double> adjusted_logits(const SampleCase& sample) {
  const SampleRow& row = sample.row;
  std::map<std::int32_t, int> generated_counts;
  for (int index = 0; index < static_cast<int>(sample.history.size()); ++index) {
    generated_counts[sample.history[index]] += index >= row.prompt_length ? 1 : 0;
  }
  std::vector<double> logits(sample.logits.begin(), sample.logits.end());
  for (const auto& [token, count] : generated_counts) {
    double& logit = logits[token];
    logit = logit > 0 ? logit / row.repetition_penalty : logit * row.repetition_penalty;
    if (count > 0) logit -= row.presence_penalty + static_cast<double>(row.frequency_penalty) * count;
  }
  for (const LogitBias& bias : sample.biases) logits[bias.token] += bias.bias;
  for (std::size_t token = 0; token < sample.allowed.size(); ++token) {
    if (!sample.allowed[token]) logits[token] = kDropped;
  }
  if (row.token_count > 0) std::fill(logits.begin() + row.token_count, logits.end(), kDropped);
  return logits;
}

std::vector<double> scores_of(std::vector<double> logits, const SampleRow& row) {
  const double largest = *std::max_element(logits.begin(), logits.end());
  for (double& logit : logits) logit = (logit - largest) / row.temperature;
  return logits;
}

/// The lowest score that survives, with top-p and min-p loosened by `slack`. `sorted` is best first.
double lowest_survivor(std::vector<double> sorted, const SampleRow& row, double slack) {
  if (row.top_k > 0 && row.top_k < static_cast<int>(sorted.size())) {
    const double last = sorted[row.top_k - 1];
    std::erase_if(sorted, [last](double score) { return score < last; });
  }
  double lowest = sorted.back();
  if (row.top_p < 1) {
    double total = 0;
    for (const double score : sorted) total += std::exp(score);
    double mass = 0;
    for (const double score : sorted) {
      lowest = score;
      mass += std::exp(score);
      if (mass / total > row.top_p + slack) break;
    }
  }
  return std::max(lowest, std::min(std::log(row.min_p) - slack, 0.0));
}

std::vector<double> best_first(std::vector<double> scores) {
  std::sort(scores.begin(), scores.end(), std::greater());
  return scores;
}

}  // namespace

std::vector<double> defined_distribution(const SampleCase& sample) {
  std::vector<double> shares = scores_of(adjusted_logits(sample), sample.row);
  const double lowest = lowest_survivor(best_first(shares), sample.row, 0);
  for (double& share : shares) share = share >= lowest ? std::exp(share) : 0;
  const double total = std::accumulate(shares.begin(), shares.end(), 0.0);
  for (double& share : shares) share /= total;
  return shares;
}

std::vector<std::int32_t> acceptable_tokens(const SampleCase& sample) {
  const SampleRow& row = sample.row;
  const auto is_finite = [](float logit) { return std::isfinite(logit); };
  if (!std::all_of(sample.logits.begin(), sample.logits.end(), is_finite)) return {kNonFiniteLogits};
  if (row.forced_token >= 0) return {row.forced_token};
  const std::vector<double> logits = adjusted_logits(sample);
  const auto best = static_cast<std::int32_t>(std::max_element(logits.begin(), logits.end()) - logits.begin());
  if (logits[best] == kDropped) return {kAllTokensBanned};
  if (row.temperature == 0 || row.top_k == 1) return {best};

  constexpr double kSlack = 1e-4;
  const std::vector<double> scores = scores_of(logits, row);
  const std::vector<double> sorted = best_first(scores);
  const auto vocabulary = static_cast<std::int32_t>(scores.size());
  std::vector<double> noisy = scores;
  for (std::int32_t token = 0; token < vocabulary; ++token) noisy[token] += gumbel_noise(row.seed, row.draw, token);
  const auto winner_with = [&](double slack) {
    const double lowest = lowest_survivor(sorted, row, slack);
    std::int32_t winner = best;
    for (std::int32_t token = 0; token < vocabulary; ++token) {
      if (scores[token] >= lowest && noisy[token] > noisy[winner]) winner = token;
    }
    return winner;
  };
  std::vector<std::int32_t> tokens{winner_with(0)};
  const double to_beat = noisy[winner_with(-kSlack)] - kSlack;
  const double lowest = lowest_survivor(sorted, row, kSlack);
  for (std::int32_t token = 0; token < vocabulary; ++token) {
    if (token != tokens[0] && scores[token] >= lowest && noisy[token] >= to_beat) tokens.push_back(token);
  }
  return tokens;
}

std::vector<double> defined_logprobs(const std::vector<float>& logits) {
  const double largest = *std::max_element(logits.begin(), logits.end());
  double mass = 0;
  for (const float logit : logits) mass += std::exp(logit - largest);
  const double log_mass = std::log(mass);
  std::vector<double> logprobs(logits.begin(), logits.end());
  for (double& logprob : logprobs) logprob = logprob - largest - log_mass;
  return logprobs;
}

std::vector<std::int32_t> likeliest_tokens(const std::vector<float>& logits, int count) {
  if (count == 0) return {};
  std::vector<std::int32_t> tokens(logits.size());
  std::iota(tokens.begin(), tokens.end(), 0);
  std::stable_sort(tokens.begin(), tokens.end(), [&](int left, int right) { return logits[left] > logits[right]; });
  tokens.resize(count);
  return tokens;
}

}  // namespace tailrace::ops
