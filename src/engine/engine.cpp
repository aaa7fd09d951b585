#include "engine/engine.h"

#include <unistd.h>

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "cluster/cluster.h"
#include "engine/host_plan.h"
#include "engine/memory_plan.h"
#include "engine/nodes/node.h"
#include "engine/speculation/settings.h"

namespace tailrace {
namespace {

/// The most that prompts may add to a step while streams decode, in the unit of `StepCosts`: 65 ms of an H100.
constexpr double kPacedPromptCost = 2.6e11;

PromptCost prompt_cost_of(const Model& model, const DeviceTraits& traits, int ranks) {
  return [costs = StepCosts(model, traits), ranks](int start, int rows) {
    return costs.prompt(start, rows) / (kPacedPromptCost * ranks);
  };
}

std::size_t host_bytes() { return static_cast<std::size_t>(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE); }

}  // namespace

std::optional<VisionInfo> vision_info(const Model& model, const TileLimits& limits) {
  if (!model.vision) return {};
  const VisionSpec& vision = *model.vision;
  return VisionInfo{std::string(name_of(vision.compute_type)), vision.layout(), vision.tiling, limits};
}

std::unique_ptr<Engine> Engine::open(const std::filesystem::path& folder, const EngineOptions& options,
                                     const LoadProgress& progress) {
  const CallerContext kept;
  validate(options);
  if (options.nodes.rank > 0) throw InvalidArgumentError("Only node 0 has an engine. The others follow it.");
  const FileWatch::Scope files;
  const Model model = open_model(folder, model_options(options));
  if (options.nodes.count > 1) return lead_nodes(model, options, progress);
  return std::make_unique<Engine>(model, choose_devices(options), options, progress);
}

Engine::Engine(const Model& model, ChosenDevices chosen, const EngineOptions& options, const LoadProgress& progress,
               const Peers& peers)
    : cluster_(peers.cluster) {
  std::vector<std::string> notices = std::exchange(chosen.notices, {});
  notices.insert(notices.end(), model.notices.begin(), model.notices.end());
  std::vector<std::string> warnings = std::exchange(chosen.warnings, {});
  group_ = std::make_unique<RankGroup>(model, std::move(chosen));
  if (group_->ranks() > 1) Deadlines::from_environment(false);  // Refuses a bad one before the long read.
  const MemoryPlan plan = group_->plan(options, peers);
  group_->load(plan, progress, [this](const std::string& fault) {
    loop_->fail(fault);
    if (cluster_) cluster_->fail(fault);
  });
  runner_ = std::make_unique<StepRunner>(*group_, peers);

  const DecoderShape& shape = model.decoder.shape;
  const SchedulerLimits& limits = plan.limits;
  const MemoryFacts facts = on_one_device(group_->facts());
  std::vector<std::size_t> rank_weight_bytes;
  for (const MemoryFacts& rank : group_->facts()) rank_weight_bytes.push_back(rank.weight_bytes);
  if (!plan.notice.empty()) notices.push_back(plan.notice);
  if (std::string notice = host_cache_notice(limits); !notice.empty()) warnings.push_back(std::move(notice));
  if (limits.sequences < options.max_batch_size) {
    notices.push_back(concat("At most ", limits.sequences, " requests run at once, and not max_batch_size=",
                             options.max_batch_size, ", because the cache holds no more recurrent states."));
  }
  if (std::string notice = speculation_notice(options); !notice.empty()) notices.push_back(std::move(notice));
  if (limits.session_len > model.context_limit) {
    warnings.push_back(concat("session_len is ", limits.session_len, ", but the model was made for ",
                              model.context_limit, " tokens at most. Answers beyond that may be poor."));
  }
  info_ = {.family = model.family,
           .variant = model.variant,
           .vision = vision_info(model, limits.tiles),
           .model_format = model.format,
           .dtype = std::string(name_of(model.decoder.compute_type)),
           .device = group_->facts().front().device,
           .vocab_size = shape.vocabulary,
           .hidden_size = shape.hidden_size,
           .session_len = limits.session_len,
           .context_limit = model.context_limit,
           .max_batch_size = limits.sequences,
           .rank_weight_bytes = std::move(rank_weight_bytes),
           .weight_bytes = facts.weight_bytes,
           .cache_bytes = cache_bytes(facts, limits),
           .cache_tokens = limits.pages * kPageTokens,
           .host_cache_bytes = host_cache_bytes(group_->facts(), limits),
           .host_cache_tokens = limits.host_pages * kPageTokens,
           .speculation = describe_speculation(model, options),
           .max_drafts = limits.max_drafts,
           .draft_vocab_size = model.drafter ? model.drafter->head.stacked_outputs() : 0,
           .routes = model.routes,
           .notices = std::move(notices),
           .warnings = std::move(warnings)};
  context_ = {.vocabulary = shape.vocabulary,
              .hidden_size = shape.hidden_size,
              .session_len = limits.session_len,
              .host_bytes = host_bytes(),
              .compute_type = model.decoder.compute_type,
              .rope = model.decoder.rope,
              .images = model.vision ? std::optional(model.vision->layout()) : std::nullopt,
              .picture_area = limits.tiles.picture_area,
              .prompt_rows = limits.prompt_rows,
              .context_limit = model.context_limit,
              .head_shortlist = options.head_shortlist,
              .token_count = options.tokenizer_size < shape.vocabulary ? options.tokenizer_size : 0,
              .learned_drafts = group_->first().learned_drafts(),
              .has_experts = model.decoder.route_shape().layers > 0,
              .logs_routes = model.routes.layers > 0};
  const Device& device = group_->first().device();
  loop_ = std::make_unique<StepLoop>(*runner_, limits, DraftBudget(model, device, options.fixed_drafts),
                                     prompt_cost_of(model, device.traits(), group_->ranks()),
                                     device.traits().runs_ahead, Seconds(options.mask_wait_seconds), outbox_);
  live_model_ = std::make_unique<LiveModel>(model, *group_, *loop_, context_.adapters, cluster_ != nullptr);
  if (cluster_) cluster_->on_fault([this](const std::string& fault) { abort(fault); });
}

Engine::~Engine() { close(); }

void Engine::set_unused_ids(std::vector<std::int32_t> ids) {
  std::erase_if(ids, [this](std::int32_t id) { return id < 0 || id >= context_.vocabulary; });
  std::ranges::sort(ids);
  ids.erase(std::unique(ids.begin(), ids.end()), ids.end());
  int count = context_.vocabulary;
  for (; !ids.empty() && ids.back() == count - 1; ids.pop_back()) --count;
  if (count == 0) {
    throw CheckpointError("The tokenizer has a token for none of the model's ids. Use this model's own tokenizer.");
  }
  context_.token_count = count < context_.vocabulary ? count : 0;
  context_.token_gaps = std::move(ids);
}

std::vector<RequestId> Engine::submit(std::vector<Request> requests) {
  std::vector<RequestId> ids;
  std::vector<std::shared_ptr<RequestState>> states;
  std::vector<Update> refusals;
  for (Request& request : requests) {
    const RequestId id = ids.emplace_back(next_id_++);
    // The top bit keeps these apart from the callers that requests name.
    if (request.caller == 0) request.caller = ~static_cast<std::uint64_t>(ids.front());
    try {
      states.push_back(std::make_shared<RequestState>(id, std::move(request), context_));
    } catch (const InvalidArgumentError& error) {
      const bool too_long = dynamic_cast<const ContextLengthError*>(&error) != nullptr;
      Update& refusal = refusals.emplace_back();
      refusal.request_id = id;
      refusal.fail(too_long ? ErrorCode::context_length_exceeded : ErrorCode::invalid_request, error.what());
    }
  }
  loop_->add(std::move(states));
  outbox_.post(refusals);
  return ids;
}

void Engine::abandon(RequestId id) {
  outbox_.ignore(id);
  cancel(id);
}

void Engine::abort(const std::string& reason) {
  const std::lock_guard lock(aborting_);
  if (group_) group_->abort(reason);
}

void Engine::close() {
  const CallerContext kept;
  const std::lock_guard lock(closing_);
  loop_->stop();
  live_model_->close();
  runner_.reset();
  if (group_) group_->stop();
  if (cluster_) {
    cluster_->close();
    cluster_->on_fault(nullptr);
  }
  const std::lock_guard pointer_lock(aborting_);
  group_.reset();
  cluster_.reset();
  outbox_.close();
}

}  // namespace tailrace
