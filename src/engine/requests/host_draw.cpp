#include "engine/requests/host_draw.h"

#include <algorithm>
#include <cmath>

#include "device/common/token_choice.h"

namespace tailrace {

HostDraw draw_on_host(const DrawInputs& inputs, int top_count, std::int32_t drawn) {
  thread_local TokenChoice choice;
  const SampleRow& row = inputs.row;
  const std::span<const float> logits = choice.adjust(
      inputs.logits, row, static_cast<int>(inputs.tokens.size()), [&](int index) { return inputs.tokens[index]; },
      inputs.biases, inputs.mask);
  const std::int32_t best = TokenChoice::best_of(logits);
  if (best == kAllTokensBanned || TokenChoice::is_greedy(row)) {
    const TokenLogprob certain{drawn >= 0 ? drawn : best, 0};
    return {certain, std::vector(std::clamp(top_count, 0, 1), certain)};
  }

  const std::span<TokenChoice::Candidate> survivors = choice.filter(logits, logits[best], row);
  const std::int32_t token = drawn >= 0 ? drawn : TokenChoice::draw(survivors, row);
  const float score = TokenChoice::score_of(logits[token], logits[best], row);
  // A GPU's rounding may keep one more token at top-p's edge.
  const bool survives = std::ranges::find(survivors, token, &TokenChoice::Candidate::token) != survivors.end();
  const auto log_mass =
      static_cast<float>(std::log(TokenChoice::mass_of(survivors) + (survives ? 0 : std::exp(score))));

  HostDraw draw{{token, score - log_mass}};
  const auto listed = survivors.first(std::min<std::size_t>(std::max(top_count, 0), survivors.size()));
  if (!listed.empty()) std::partial_sort(survivors.begin(), survivors.begin() + std::ssize(listed), survivors.end());
  for (const TokenChoice::Candidate& each : listed) {
    if (each.score != TokenChoice::kBanned) draw.top.push_back({each.token, each.score - log_mass});
  }
  return draw;
}

}  // namespace tailrace
