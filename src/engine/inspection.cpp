#include "engine/inspection.h"

#include <utility>

#include "cuda/caller_context.h"
#include "engine/planned_card.h"
#include "engine/rank_group.h"

namespace tailrace {
namespace {

void add_plan(const Model& model, const EngineOptions& options, ChosenDevices chosen, Inspection& found) {
  found.notes = chosen.warnings;
  const RankGroup group(model, std::move(chosen));
  for (const MemoryFacts& facts : group.facts()) {
    found.ranks.push_back({.device = facts.device, .free_bytes = facts.free_bytes, .weight_bytes = facts.weight_bytes});
  }
  const MemoryPlan plan = group.plan(options);
  for (std::size_t rank = 0; rank < found.ranks.size(); ++rank) {
    found.ranks[rank].step_bytes = group.facts()[rank].step_bytes(plan.limits, plan.session_len);
    found.ranks[rank].cache_bytes = group.facts()[rank].page_bytes * plan.limits.pages;
  }
  found.cache_tokens = plan.limits.pages * kPageTokens;
  found.session_len = plan.session_len;
  found.max_batch_size = plan.limits.sequences;
  if (!plan.notice.empty()) found.notes.push_back(plan.notice);
}

}  // namespace

Inspection inspect(const std::filesystem::path& folder, const EngineOptions& options, std::size_t card_bytes) {
  const cuda::CallerContext kept;
  validate(options);
  ModelSurvey survey = survey_model(folder, model_options(options));
  Inspection found;
  found.family = std::move(survey.family);
  found.problems = std::move(survey.problems);
  if (!survey.model) return found;
  const Model& model = *survey.model;
  found.variant = model.variant;
  found.model_format = model.format;
  found.dtype = name_of(model.decoder.compute_type);
  found.context_limit = model.context_limit;
  try {
    add_plan(model, options, card_bytes > 0 ? plan_cards(options, card_bytes) : choose_devices(options), found);
  } catch (const Error& error) {
    found.misfit = error.what();
  }
  found.notes.insert(found.notes.end(), model.notices.begin(), model.notices.end());
  return found;
}

}  // namespace tailrace
