#include "cpu/sampler.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "cpu/kv_cache.h"

namespace tailrace::cpu {
namespace {

constexpr float kBanned = -std::numeric_limits<float>::infinity();

bool has_penalties(const SampleRow& row) {
  return row.repetition_penalty != 1 || row.presence_penalty != 0 || row.frequency_penalty != 0;
}

std::span<const float> without_padding(std::span<const float> logits, const SampleRow& row) {
  return logits.first(row.tokens_among(static_cast<int>(logits.size())));
}

void ban_unmasked(std::span<float> logits, const std::uint32_t* masks, std::size_t mask) {
  constexpr std::size_t kWordBits = 32;
  const std::uint32_t* words = masks + mask * ceil_div(logits.size(), kWordBits);
  for (std::size_t token = 0; token < logits.size(); ++token) {
    if ((words[token / kWordBits] >> (token % kWordBits) & 1U) == 0) logits[token] = kBanned;
  }
}

}  // namespace

std::size_t Sampler::bytes(int vocabulary) {
  return (sizeof(float) + sizeof(std::int32_t) + sizeof(Candidate)) * vocabulary;
}

Sampler::Sampler(int vocabulary, SummarizeLogits summarize) : summarize_(summarize) {
  adjusted_.reserve(vocabulary);
  counts_.reserve(vocabulary);
  candidates_.reserve(vocabulary);
}

void Sampler::sample(std::span<const float> logits, const Batch& batch, const Sampling& sampling, int index) {
  const SampleRow& row = sampling.rows[index];
  const LogitSummary summary = summarize_(logits.data(), static_cast<int>(logits.size()));
  const auto with_logprob = [&](std::int32_t token) -> TokenLogprob {
    return {token, token < 0 ? 0 : logits[token] - logits[summary.best] - std::log(summary.mass)};
  };

  std::int32_t token = kNonFiniteLogits;
  if (summary.best != kNonFiniteLogits) {
    token = row.forced_token >= 0 ? row.forced_token : choose(logits, summary.best, batch, sampling, row);
    if (row.top_count > 0) {
      list_candidates(without_padding(logits, row));
      std::partial_sort(candidates_.begin(), candidates_.begin() + row.top_count, candidates_.end());
      for (int rank = 0; rank < row.top_count; ++rank) {
        sampling.top_logprobs[row.first_top + rank] = with_logprob(candidates_[rank].token);
      }
    }
  }
  sampling.chosen[index] = with_logprob(token);
}

std::int32_t Sampler::choose(std::span<const float> logits, std::int32_t best, const Batch& batch,
                             const Sampling& sampling, const SampleRow& row) {
  const bool is_adjusted = has_penalties(row) || row.bias_count > 0 || row.mask >= 0;
  if (is_adjusted) {
    adjusted_.assign(logits.begin(), logits.end());
    if (has_penalties(row)) penalize(logits, batch, row);
    for (int entry = row.first_bias; entry < row.first_bias + row.bias_count; ++entry) {
      const auto [token, bias] = sampling.biases[entry];
      // A ban holds even where a penalty overflowed to infinity.
      adjusted_[token] = bias == kBanned ? kBanned : adjusted_[token] + bias;
    }
    if (row.mask >= 0) ban_unmasked(adjusted_, sampling.masks, row.mask);
    logits = adjusted_;
  }
  logits = without_padding(logits, row);
  if (is_adjusted || best >= std::ssize(logits)) {
    best = static_cast<std::int32_t>(std::max_element(logits.begin(), logits.end()) - logits.begin());
    if (logits[best] == kBanned) return kAllTokensBanned;
  }
  return row.temperature == 0 || row.top_k == 1 ? best : draw(logits, logits[best], row);
}

void Sampler::penalize(std::span<const float> logits, const Batch& batch, const SampleRow& row) {
  const BatchSequence& sequence = batch.sequences[row.sequence];
  const auto for_each_token_from = [&](int first, const auto& visit) {
    for (int index = first; index < sequence.length - row.later_rows; ++index) {
      const auto token = static_cast<std::size_t>(batch.history(sequence, index));
      // A row given as an embedding may carry an id that the head lacks.
      if (token < logits.size()) visit(token);
    }
  };
  for_each_token_from(0, [&](std::size_t token) {
    const float logit = logits[token];
    adjusted_[token] = logit > 0 ? logit / row.repetition_penalty : logit * row.repetition_penalty;
  });
  counts_.resize(logits.size());
  for_each_token_from(row.prompt_length, [&](std::size_t token) { ++counts_[token]; });
  for_each_token_from(row.prompt_length, [&](std::size_t token) {
    const auto count = static_cast<float>(std::exchange(counts_[token], 0));
    if (count > 0) adjusted_[token] -= row.presence_penalty + row.frequency_penalty * count;
  });
}

std::int32_t Sampler::draw(std::span<const float> logits, float largest, const SampleRow& row) {
  list_candidates(logits);
  for (Candidate& candidate : candidates_) {
    // Infinity less infinity would be NaN.
    candidate.score = candidate.score == largest ? 0 : (candidate.score - largest) / row.temperature;
  }
  if (row.top_k > 0 && static_cast<std::size_t>(row.top_k) < candidates_.size()) {
    std::partial_sort(candidates_.begin(), candidates_.begin() + row.top_k, candidates_.end());
    drop_below(candidates_[row.top_k - 1].score);
  }
  if (row.top_p < 1) drop_below(top_p_threshold(row.top_p));
  if (row.min_p > 0) {
    std::erase_if(candidates_, [&](const Candidate& candidate) { return std::exp(candidate.score) < row.min_p; });
  }
  Candidate winner{kBanned, kAllTokensBanned};
  for (const auto [score, token] : candidates_) {
    winner = std::min(winner, {score + gumbel_noise(row.seed, row.draw, token), token});
  }
  return winner.token;
}

void Sampler::list_candidates(std::span<const float> scores) {
  candidates_.resize(scores.size());
  for (std::size_t token = 0; token < scores.size(); ++token) {
    candidates_[token] = {scores[token], static_cast<std::int32_t>(token)};
  }
}

void Sampler::drop_below(float score) {
  std::erase_if(candidates_, [score](const Candidate& candidate) { return candidate.score < score; });
}

/// Halves the range that holds the last candidate kept, which takes linear time in all.
float Sampler::top_p_threshold(float top_p) {
  const auto mass_of = [](auto first, auto last) {
    double mass = 0;
    for (; first != last; ++first) mass += std::exp(first->score);
    return mass;
  };
  auto first = candidates_.begin();
  auto last = candidates_.end();
  double mass_to_exceed = top_p * mass_of(first, last);
  while (last - first > 1) {
    const auto middle = first + (last - first) / 2;
    std::nth_element(first, middle, last);
    const double better_mass = mass_of(first, middle);
    if (better_mass > mass_to_exceed) {
      last = middle;
    } else {
      mass_to_exceed -= better_mass;
      first = middle;
    }
  }
  return first->score;
}

}  // namespace tailrace::cpu
