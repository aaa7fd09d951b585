#include "cpu/sampler.h"

#include <algorithm>
#include <cmath>

#include "cpu/kv_cache.h"

namespace tailrace::cpu {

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
      const auto candidates = choice_.list(TokenChoice::without_padding(logits, row));
      std::partial_sort(candidates.begin(), candidates.begin() + row.top_count, candidates.end());
      for (int rank = 0; rank < row.top_count; ++rank) {
        sampling.top_logprobs[row.first_top + rank] = with_logprob(candidates[rank].token);
      }
    }
  }
  sampling.chosen[index] = with_logprob(token);
}

std::int32_t Sampler::choose(std::span<const float> logits, std::int32_t best, const Batch& batch,
                             const Sampling& sampling, const SampleRow& row) {
  const bool is_adjusted = row.has_penalty() || row.bias_count > 0 || row.mask >= 0;
  if (is_adjusted) {
    const auto token_at = [&](int index) { return batch.history(batch.sequences[row.sequence], index); };
    const int length = row.has_penalty() ? batch.sequences[row.sequence].length - row.later_rows : 0;
    const LogitBias* biases = row.bias_count > 0 ? sampling.biases + row.first_bias : nullptr;
    const std::size_t mask_words = ceil_div(logits.size(), std::size_t{32});
    logits = choice_.adjust(logits, row, length, token_at, std::span(biases, row.bias_count),
                            row.mask >= 0 ? sampling.masks + row.mask * mask_words : nullptr);
  }
  logits = TokenChoice::without_padding(logits, row);
  if (is_adjusted || best >= std::ssize(logits)) best = TokenChoice::best_of(logits);
  if (best == kAllTokensBanned || TokenChoice::is_greedy(row)) return best;
  return TokenChoice::draw(choice_.filter(logits, logits[best], row), row);
}

}  // namespace tailrace::cpu
