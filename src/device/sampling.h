#pragma once

#include <cmath>
#include <cstdint>

#include "base/arithmetic.h"
#include "device/batch.h"

namespace tailrace {

inline constexpr int kMaxTopLogprobs = 1024;

/// Added to one token's logit. Minus infinity bans the token.
struct LogitBias {
  std::int32_t token = 0;
  float bias = 0;
};

/// How to choose from one row of logits. The steps, in order:
///  1. The repetition penalty, once for each id in the sequence: it divides a positive logit and multiplies any other.
///  2. Minus the presence penalty, and the frequency penalty times the count, for each id after the prompt.
///  3. The biases, and then the mask, in which a clear bit bans the token.
///  4. At temperature 0 or top_k 1, the largest logit wins, and of equals the lowest id. Otherwise, with
///     score = (logit - largest logit) / temperature:
///  5. Top-k keeps the k best. Top-p keeps the fewest of those whose share of their mass exceeds p. Both keep all
///     that tie with the last one kept. Min-p drops those with exp(score) < min_p.
///  6. The survivor with the largest score + gumbel_noise(seed, draw, id) wins.
struct SampleRow {
  /// The batch's sequence whose tokens the penalties count.
  std::int32_t sequence = 0;
  std::int32_t prompt_length = 0;
  /// How many of that sequence's last tokens come after this row, and so are not counted.
  std::int32_t later_rows = 0;
  /// When not negative, this token is chosen and the steps are skipped: that scores a given text.
  std::int32_t forced_token = -1;
  std::uint64_t seed = 0;
  /// How many tokens the request has drawn before this one.
  std::int32_t draw = 0;
  /// 0 is off.
  std::int32_t top_k = 0;
  float temperature = 0;
  float top_p = 1;
  float min_p = 0;
  float repetition_penalty = 1;
  float presence_penalty = 0;
  float frequency_penalty = 0;
  /// A range of `Sampling::biases`, with no token twice.
  std::int32_t first_bias = 0;
  std::int32_t bias_count = 0;
  /// The range of `Sampling::top_logprobs` that receives the likeliest tokens, best first and of equals the lowest id.
  /// The count is at most kMaxTopLogprobs and at most the vocabulary.
  std::int32_t first_top = 0;
  std::int32_t top_count = 0;
  /// A row of `Sampling::masks`, or -1.
  std::int32_t mask = -1;
  /// When positive, nothing that the caller sees depends on more than the logits that a penalty changes, and this many
  /// of the largest others, among those of the tokens that `mask` and `token_count` allow.
  std::int32_t reads_best = 0;
  /// When positive, the ids from this one on are padding. They count in log-probabilities, but are never drawn or
  /// listed, so `top_count` is at most this.
  std::int32_t token_count = 0;

  TAILRACE_HOST_DEVICE bool has_penalty() const {
    return repetition_penalty != 1 || presence_penalty != 0 || frequency_penalty != 0;
  }

  /// How many of a row's logits belong to tokens.
  TAILRACE_HOST_DEVICE int tokens_among(int vocabulary) const {
    return token_count > 0 && token_count < vocabulary ? token_count : vocabulary;
  }
};

/// A log-probability is the model's own, before any penalty or filter.
struct TokenLogprob {
  std::int32_t token = 0;
  float logprob = 0;
};

/// In place of a chosen token: the row held a NaN or an infinity.
inline constexpr std::int32_t kNonFiniteLogits = -1;
/// In place of a chosen token: every token was banned.
inline constexpr std::int32_t kAllTokensBanned = -2;

/// Device memory. `rows` and `chosen` have one entry for each row of logits.
struct Sampling {
  const SampleRow* rows = nullptr;
  const LogitBias* biases = nullptr;
  TokenLogprob* chosen = nullptr;
  TokenLogprob* top_logprobs = nullptr;
  /// [masks, ceil(vocabulary / 32)]: token t is bit t % 32 of word t / 32.
  const std::uint32_t* masks = nullptr;
};

/// Where one rank's part of a head stands in the vocabulary, by which `masks` are laid out as `Sampling`'s.
struct HeadPart {
  int first_token = 0;
  int vocabulary = 0;
  const std::uint32_t* masks = nullptr;
  /// Has the tokens that penalties count.
  Batch batch = {};
};

/// SplitMix64's finaliser.
TAILRACE_HOST_DEVICE constexpr std::uint64_t mix_bits(std::uint64_t bits) {
  bits = (bits ^ (bits >> 30U)) * 0xbf58476d1ce4e5b9ULL;
  bits = (bits ^ (bits >> 27U)) * 0x94d049bb133111ebULL;
  return bits ^ (bits >> 31U);
}

/// Stateless, so that a draw depends on neither the batch nor preemption.
TAILRACE_HOST_DEVICE inline float gumbel_noise(std::uint64_t seed, std::int32_t draw, std::int32_t token) {
  const std::uint64_t counter = (static_cast<std::uint64_t>(draw) << 32U) | static_cast<std::uint32_t>(token);
  const std::uint64_t bits = mix_bits(mix_bits(seed) + (counter + 1) * 0x9e3779b97f4a7c15ULL);
  // The winners lie near 0 here, where a float is finest; the cap keeps the inner logarithm finite.
  const float uniform = fminf((static_cast<float>(bits >> 24U) + 0.5F) * 0x1p-40F, 0x1.fffffep-1F);
  return -logf(-log1pf(-uniform));
}

}  // namespace tailrace
