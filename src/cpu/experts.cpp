#include "cpu/experts.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numeric>
#include <span>
#include <utility>

#include "cpu/memory.h"
#include "device/common/expert_scratch.h"

namespace tailrace::cpu {
namespace {

void choose(const float* scores, const ExpertSet& set, std::span<ExpertChoice> choices) {
  const Routing& routing = set.routing;
  std::array<int, kMaxExperts> order{};
  std::iota(order.begin(), order.end(), 0);
  // NaN comes first, so that it reaches the row's logits.
  std::ranges::partial_sort(
      order.begin(), order.begin() + routing.chosen, order.begin() + routing.experts, {}, [&](int expert) {
        const float score = scores[expert];
        return std::pair(std::isnan(score) ? std::numeric_limits<float>::lowest() : -score, expert);
      });
  const auto mass_of = [&](int expert) { return std::exp(scores[expert] - scores[order.front()]); };
  float mass = 0;
  for (int index = 0; index < (routing.renormalized ? routing.chosen : routing.experts); ++index) {
    mass += mass_of(routing.renormalized ? order[index] : index);
  }
  for (int place = 0; place < routing.chosen; ++place) {
    const int own = order[place] - set.first;
    choices[place] = {own >= 0 && own < set.held() ? own : -1, mass_of(order[place]) / mass};
  }
  if (routing.has_shared) choices.back() = {routing.experts, 1 / (1 + std::exp(-scores[routing.experts]))};
}

void add_scaled(const float* term, float factor, int width, float* sum) {
  for (int column = 0; column < width; ++column) sum[column] += factor * term[column];
}

}  // namespace

std::size_t HostExperts::scratch_bytes(const Needs& needs) { return ExpertScratch::bytes(needs, DType::f32); }

void HostExperts::reserve(const Needs& needs) {
  memory_ = allocate_pages(scratch_bytes(needs));
  scratch_ = Arena(memory_.get(), scratch_bytes(needs));
}

void HostExperts::mix(const Rows& residual, const ExpertSet& set, const MixOptions& options) {
  Arena arena = scratch_;
  const ExpertScratch scratch = ExpertScratch::carve(arena, set, residual.count, DType::f32);
  const int taken = set.routing.taken();
  const std::span choices(static_cast<ExpertChoice*>(scratch.choices.data), std::size_t{1} * residual.count * taken);
  const auto choices_of = [&](int row) { return choices.subspan(std::size_t{1} * row * taken, taken); };
  pool_.for_each(residual.count,
                 [&](int row, int /*thread*/) { choose(row_of(options.scores, row), set, choices_of(row)); });

  // Each expert's rows lie together among the terms: first as its input, then as its result.
  std::array<int, kMaxExperts + 2> starts{};
  for (const ExpertChoice& choice : choices) starts[choice.expert + 1] += choice.expert >= 0 ? 1 : 0;
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  std::array<int, kMaxExperts + 2> next = starts;
  // From here on a choice names its row of the terms.
  for (ExpertChoice& choice : choices) choice.expert = choice.expert >= 0 ? next[choice.expert]++ : -1;

  device_.normalize(residual, *options.norm, scratch.normed.slice(0, residual.count));
  pool_.for_each(residual.count, [&](int row, int /*thread*/) {
    for (const auto& [term, weight] : choices_of(row)) {
      if (term >= 0) std::copy_n(row_of(scratch.normed, row), residual.width, row_of(scratch.terms, term));
    }
  });
  for (int expert = 0; expert < set.held(); ++expert) {
    const Rows rows = scratch.terms.slice(starts[expert], starts[expert + 1] - starts[expert]);
    if (rows.count == 0) continue;
    const Rows gated = scratch.gated.slice(0, rows.count);
    device_.linear(rows, *set.gate_ups[expert], gated, {});
    device_.linear(gated, *set.downs[expert], rows, {});
  }

  pool_.for_each(residual.count, [&](int row, int /*thread*/) {
    float* sum = row_of(residual, row);
    if (!options.accumulate) std::fill_n(sum, residual.width, 0.0F);
    if (options.shared.count > 0) {
      const float score = row_of(options.scores, row)[set.routing.experts];
      add_scaled(row_of(options.shared, row), 1 / (1 + std::exp(-score)), residual.width, sum);
    }
    for (const auto& [term, weight] : choices_of(row)) {
      if (term >= 0) add_scaled(row_of(scratch.terms, term), weight, residual.width, sum);
    }
  });
}

}  // namespace tailrace::cpu
