#include "engine/pooling/pooling_plan.h"

#include <algorithm>

#include "backends/planned_gpus.h"
#include "base/text.h"

namespace tailrace {
namespace {

/// A decoder's step holds the keys and values of its longest text, and often shares its GPU with a model that chats.
constexpr int kUsualDecoderLength = 32768;
/// Each takes a recurrent state of many megabytes.
constexpr int kUsualHybridTexts = 32;
constexpr int kLeastPlannedRows = 256;

/// Empty if all the ranks fit.
std::string find_shortfall(const std::deque<PoolingRank>& ranks, std::span<const int> places,
                           const PoolingLimits& limits) {
  for (std::size_t rank = 0; rank < ranks.size(); ++rank) {
    double weights = 0;
    double steps = 0;
    for (std::size_t other = 0; other < ranks.size(); ++other) {
      if (places[other] != places[rank]) continue;
      weights += static_cast<double>(ranks[other].weight_bytes());
      steps += static_cast<double>(ranks[other].step_bytes(limits));
    }
    const DeviceSizes& device = ranks[rank].device();
    if (const auto free = static_cast<double>(device.free_bytes()); weights + steps > free) {
      return concat(device.description(), " has ", describe_bytes(free), " free; the weights take ",
                    describe_bytes(weights), ", and a step of ", limits.rows(), " tokens ", describe_bytes(steps), ".");
    }
  }
  return {};
}

/// For `ChosenDevices` or `PlannedGpus`.
void add_pooling_plan(const PoolingModel& model, const PoolingRecipe& recipe, const EngineOptions& options,
                      const auto& chosen, Inspection& found) {
  std::deque<PoolingRank> ranks;
  for (std::size_t rank = 0; rank < chosen.devices.size(); ++rank) {
    DeviceSizes& device = *chosen.devices[rank];
    ranks.emplace_back(model, recipe, device, *chosen.communicators.ranks[rank], *device.create_weight_list());
    found.ranks.push_back({device.description(), device.free_bytes(), ranks.back().weight_bytes()});
  }
  const PoolingPlan plan = plan_pooling(model, recipe, ranks, chosen.places, options);
  for (std::size_t rank = 0; rank < ranks.size(); ++rank) {
    found.ranks[rank].step_bytes = ranks[rank].step_bytes(plan.limits);
  }
  found.session_len = plan.limits.length;
  found.max_batch_size = plan.limits.texts;
  if (!plan.notice.empty()) found.notes.push_back(plan.notice);
}

}  // namespace

void validate_for_pooling(const EngineOptions& options) {
  validate(options);
  const auto refuse = [](bool is_set, const char* name) {
    if (!is_set) return;
    throw InvalidArgumentError(concat(name, " is set, but serves only models that generate text. Leave it unset."));
  };
  refuse(!options.adapters.empty(), "adapters");
  refuse(options.quant_policy != 0, "quant_policy");
  refuse(options.host_cache_gb != 0, "host_cache_gb");
  refuse(options.nodes.count > 1, "nnodes");
  refuse(!options.speculative_method.empty() && options.speculative_method != "none", "The speculative method");
}

PoolingPlan plan_pooling(const PoolingModel& model, const PoolingRecipe& recipe, const std::deque<PoolingRank>& ranks,
                         std::span<const int> places, const EngineOptions& options) {
  const DeviceTraits traits = ranks.front().device().traits();
  int wanted = std::min(model.context_limit, model.decoder ? kUsualDecoderLength : kMaxSessionLength);
  if (recipe.usual_length > 0) wanted = std::min(wanted, recipe.usual_length);
  if (options.session_len > 0) wanted = options.session_len;
  const int usual_texts = ranks.front().has_states() ? kUsualHybridTexts : traits.sequences;
  PoolingLimits limits{.length = wanted,
                       .shared_rows = std::min(options.max_prefill_token_num, traits.prompt_rows),
                       .texts = options.max_batch_size > 0 ? options.max_batch_size : usual_texts};
  while (true) {
    limits.blocks = model.decoder ? ceil_div(limits.rows(), kPageTokens) : 0;
    const std::string shortfall = find_shortfall(ranks, places, limits);
    if (shortfall.empty()) break;
    const int rows = limits.rows() / 2;
    if (rows < kLeastPlannedRows || (options.session_len > 0 && limits.shared_rows <= limits.length)) {
      throw OutOfMemoryError(concat(shortfall, " Free some memory",
                                    options.session_len > 0 ? ", lower session_len" : "", ", or use a smaller model."));
    }
    limits.shared_rows = std::min(limits.shared_rows, rows);
    if (options.session_len == 0) limits.length = std::min(limits.length, rows);
  }
  if (limits.length == wanted) return {limits};
  return {limits, concat("A text may have ", limits.length, " tokens, and not ", wanted, ", for lack of memory.")};
}

Inspection inspect_pooling(const std::filesystem::path& folder, const EngineOptions& options,
                           const PoolingRecipe& recipe, std::size_t gpu_bytes) {
  const CallerContext kept;
  validate_for_pooling(options);
  Inspection found;
  PoolingModel model;
  try {
    model = open_pooling_model(folder, model_options(options), recipe);
  } catch (const CheckpointError& error) {
    found.problems.emplace_back(error.what());
    return found;
  }
  found.family = model.family;
  found.model_format = model.format;
  found.dtype = name_of(model.compute_type());
  found.context_limit = model.context_limit;
  found.notes = model.notices;
  try {
    if (gpu_bytes > 0) {
      add_pooling_plan(model, recipe, options, plan_gpus(options, gpu_bytes), found);
    } else {
      add_pooling_plan(model, recipe, options, choose_devices(options), found);
    }
  } catch (const Error& error) {
    found.misfit = error.what();
  }
  return found;
}

}  // namespace tailrace
