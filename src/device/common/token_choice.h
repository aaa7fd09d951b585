#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <span>
#include <utility>
#include <vector>

#include "device/sampling.h"

namespace tailrace {

/// The steps of `SampleRow` on the host, with one thread's scratch memory.
class TokenChoice {
 public:
  static constexpr float kBanned = -std::numeric_limits<float>::infinity();

  struct Candidate {
    float score;
    std::int32_t token;

    /// The better comes first, and of equals the lower id.
    bool operator<(const Candidate& other) const {
      return score > other.score || (score == other.score && token < other.token);
    }
  };

  static std::size_t bytes(int vocabulary) {
    return (sizeof(float) + sizeof(std::int32_t) + sizeof(Candidate)) * vocabulary;
  }

  static bool is_greedy(const SampleRow& row) { return row.temperature == 0 || row.top_k == 1; }

  static std::span<const float> without_padding(std::span<const float> logits, const SampleRow& row) {
    return logits.first(row.tokens_among(static_cast<int>(logits.size())));
  }

  /// kAllTokensBanned if there is none.
  static std::int32_t best_of(std::span<const float> logits) {
    const auto best = std::max_element(logits.begin(), logits.end());
    return *best == kBanned ? kAllTokensBanned : static_cast<std::int32_t>(best - logits.begin());
  }

  explicit TokenChoice(int vocabulary = 0) {
    adjusted_.reserve(vocabulary);
    counts_.reserve(vocabulary);
    candidates_.reserve(vocabulary);
  }

  /// Steps 1 to 3. `token_at` gives each of the sequence's `length` tokens, and `mask` may be null. The result has no
  /// padding, and lasts until the next call.
  template <typename History>
  std::span<const float> adjust(std::span<const float> logits, const SampleRow& row, int length,
                                const History& token_at, std::span<const LogitBias> biases, const std::uint32_t* mask) {
    adjusted_.assign(logits.begin(), logits.end());
    if (row.has_penalty()) penalize(logits, row, length, token_at);
    // A ban holds even where a penalty overflowed to infinity.
    for (const auto [token, bias] : biases) adjusted_[token] = bias == kBanned ? kBanned : adjusted_[token] + bias;
    for (std::size_t token = 0; mask != nullptr && token < adjusted_.size(); ++token) {
      if ((mask[token / 32] >> (token % 32) & 1U) == 0) adjusted_[token] = kBanned;
    }
    return without_padding(adjusted_, row);
  }

  /// Every token with its score, until the next call.
  std::span<Candidate> list(std::span<const float> scores) {
    candidates_.resize(scores.size());
    for (std::size_t token = 0; token < scores.size(); ++token) {
      candidates_[token] = {scores[token], static_cast<std::int32_t>(token)};
    }
    return candidates_;
  }

  static float score_of(float logit, float largest, const SampleRow& row) {
    return logit == largest ? 0 : (logit - largest) / row.temperature;  // Infinity less infinity would be NaN.
  }

  /// Steps 4 and 5, for a row that is not greedy: the survivors in no order, until the next call.
  std::span<Candidate> filter(std::span<const float> logits, float largest, const SampleRow& row) {
    for (Candidate& candidate : list(logits)) candidate.score = score_of(candidate.score, largest, row);
    if (row.top_k > 0 && static_cast<std::size_t>(row.top_k) < candidates_.size()) {
      std::partial_sort(candidates_.begin(), candidates_.begin() + row.top_k, candidates_.end());
      drop_below(candidates_[row.top_k - 1].score);
    }
    if (row.top_p < 1) drop_below(top_p_threshold(row.top_p));
    if (row.min_p > 0) {
      std::erase_if(candidates_, [&](const Candidate& candidate) { return std::exp(candidate.score) < row.min_p; });
    }
    return candidates_;
  }

  /// Step 6.
  static std::int32_t draw(std::span<const Candidate> survivors, const SampleRow& row) {
    Candidate winner{kBanned, kAllTokensBanned};
    for (const auto [score, token] : survivors) {
      winner = std::min(winner, {score + gumbel_noise(row.seed, row.draw, token), token});
    }
    return winner.token;
  }

  static double mass_of(std::span<const Candidate> candidates) {
    double mass = 0;
    for (const Candidate& candidate : candidates) mass += std::exp(candidate.score);
    return mass;
  }

 private:
  template <typename History>
  void penalize(std::span<const float> logits, const SampleRow& row, int length, const History& token_at) {
    const auto for_each_token_from = [&](int first, const auto& visit) {
      for (int index = first; index < length; ++index) {
        const auto token = static_cast<std::size_t>(token_at(index));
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

  void drop_below(float score) {
    std::erase_if(candidates_, [score](const Candidate& candidate) { return candidate.score < score; });
  }

  /// Halves the range that holds the last candidate kept, which takes linear time in all.
  float top_p_threshold(float top_p) {
    std::span<Candidate> range = candidates_;
    double mass_to_exceed = top_p * mass_of(range);
    while (range.size() > 1) {
      const std::span<Candidate> better = range.first(range.size() / 2);
      std::nth_element(range.begin(), range.begin() + std::ssize(better), range.end());
      const double better_mass = mass_of(better);
      if (better_mass > mass_to_exceed) {
        range = better;
      } else {
        mass_to_exceed -= better_mass;
        range = range.subspan(better.size());
      }
    }
    return range.front().score;
  }

  std::vector<float> adjusted_;
  /// All zero between calls.
  std::vector<std::int32_t> counts_;
  std::vector<Candidate> candidates_;
};

}  // namespace tailrace
