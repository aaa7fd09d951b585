#include "engine/inspection.h"

#include <deque>
#include <utility>

#include "backends/planned_gpus.h"
#include "engine/host_plan.h"
#include "engine/speculation/settings.h"
#include "engine/worker/model_shard.h"

namespace tailrace {
namespace {

/// For `ChosenDevices` or `PlannedGpus`.
void add_plan(const Model& model, const EngineOptions& options, const auto& chosen, Inspection& found) {
  std::deque<ModelShard> shards;
  std::vector<MemoryFacts> ranks;
  for (std::size_t rank = 0; rank < chosen.devices.size(); ++rank) {
    DeviceSizes& device = *chosen.devices[rank];
    const ModelShard& shard =
        shards.emplace_back(model, device, *chosen.communicators.ranks[rank], *device.create_weight_list());
    const MemoryFacts& facts = ranks.emplace_back(shard.facts());
    found.ranks.push_back({.device = facts.device, .free_bytes = facts.free_bytes, .weight_bytes = facts.weight_bytes});
  }
  found.drafter_bytes = ranks.front().drafter_bytes;
  const MemoryPlan plan = plan_ranks(ranks, chosen.places, options);
  for (std::size_t rank = 0; rank < ranks.size(); ++rank) {
    found.ranks[rank].step_bytes = ranks[rank].step_bytes(plan.limits);
    found.ranks[rank].cache_bytes = cache_bytes(ranks[rank], plan.limits);
  }
  found.cache_tokens = plan.limits.pages * kPageTokens;
  found.host_cache_bytes = host_cache_bytes(ranks, plan.limits);
  found.host_cache_tokens = plan.limits.host_pages * kPageTokens;
  found.session_len = plan.limits.session_len;
  found.max_batch_size = plan.limits.sequences;
  if (!plan.notice.empty()) found.notes.push_back(plan.notice);
  if (std::string notice = host_cache_notice(plan.limits); !notice.empty()) found.notes.push_back(std::move(notice));
}

}  // namespace

Inspection inspect(const std::filesystem::path& folder, const EngineOptions& options, std::size_t gpu_bytes) {
  const CallerContext kept;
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
  found.speculation = describe_speculation(model, options);
  try {
    if (gpu_bytes > 0) {
      add_plan(model, options, plan_gpus(options, gpu_bytes), found);
    } else {
      const ChosenDevices chosen = choose_devices(options);
      found.notes = chosen.warnings;
      check_host_memory(options);
      add_plan(model, options, chosen, found);
    }
  } catch (const Error& error) {
    found.misfit = error.what();
  }
  found.notes.insert(found.notes.end(), model.notices.begin(), model.notices.end());
  if (std::string notice = speculation_notice(options); !notice.empty()) found.notes.push_back(std::move(notice));
  return found;
}

}  // namespace tailrace
