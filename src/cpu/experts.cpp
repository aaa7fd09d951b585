#include "cpu/experts.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <span>

#include "cpu/gating.h"
#include "cpu/memory.h"
#include "cpu/weights.h"
#include "device/common/routing.h"

namespace tailrace::cpu {
namespace {

RouterTerms router_terms(const ExpertSet& set) {
  const auto values_if_any = [](const std::shared_ptr<const Vector>& vector) {
    return vector ? values_of(*vector) : nullptr;
  };
  return {values_if_any(set.choice_biases), values_if_any(set.expert_scales)};
}

void choose(const float* scores, const ExpertSet& set, std::span<ExpertChoice> choices) {
  const Routing& routing = set.routing;
  choose_on_host(routing, router_terms(set), scores, choices);
  for (ExpertChoice& choice : choices.first(routing.chosen)) {
    const int own = choice.expert - set.first;
    choice.expert = own >= 0 && own < set.held() ? own : -1;
  }
  if (routing.has_shared) choices.back() = {routing.experts, shared_weight(routing, scores)};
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
    const Matrix& gate_up = *set.gate_ups[expert];
    const Rows products = gate_up.gated() ? gated : scratch.alternating.slice(0, rows.count);
    device_.linear(rows, gate_up, products, {});
    if (!gate_up.gated()) {
      pool_.for_each(rows.count, [&](int row, int /*thread*/) {
        const float* pair = row_of(products, row);
        for (float& value : std::span(row_of(gated, row), gated.width)) {
          value = join_gate(gate_up.gating(), pair[0], pair[1]);
          pair += 2;
        }
      });
    }
    device_.linear(gated, *set.downs[expert], rows, {});
  }

  pool_.for_each(residual.count, [&](int row, int /*thread*/) {
    float* sum = row_of(residual, row);
    if (!options.accumulate) std::fill_n(sum, residual.width, 0.0F);
    if (options.shared.count > 0) {
      add_scaled(row_of(options.shared, row), shared_weight(set.routing, row_of(options.scores, row)), residual.width,
                 sum);
    }
    for (const auto& [term, weight] : choices_of(row)) {
      if (term >= 0) add_scaled(row_of(scratch.terms, term), weight, residual.width, sum);
    }
  });
}

void HostExperts::log_routes(const Batch& batch, const ExpertSet& set, const Rows& scores, const RouteLog& log,
                             int first_column) {
  pool_.for_each(scores.count, [&](int row, int /*thread*/) {
    std::array<ExpertChoice, kMaxChosenExperts> choices;
    choose_on_host(set.routing, router_terms(set), row_of(scores, row), choices);
    for (int place = 0; place < set.routing.chosen; ++place) {
      log.write(batch, row, first_column + place, choices[place].expert);
    }
  });
}

}  // namespace tailrace::cpu
