#include "engine/engine.h"

#include <unistd.h>

#include <utility>

#include "device/communicator.h"
#include "engine/memory_plan.h"

namespace tailrace {
namespace {

DecoderLimits decoder_limits(const StepCapacity& capacity) { return {capacity.rows, capacity.logit_rows}; }

StepLimits step_limits(const StepCapacity& capacity, const Decoder& decoder, const ImageEncoder* encoder) {
  std::vector<MatrixUse> matrices = decoder.matrix_uses(decoder_limits(capacity));
  if (capacity.tiles.batch > 0) encoder->list_matrices(capacity.tiles, matrices);
  return {.rows = capacity.rows,
          .sequences = capacity.sequences,
          .sample_rows = capacity.logit_rows,
          .vocabulary = capacity.vocabulary,
          .attention = decoder.attention_shape(),
          .matrices = std::move(matrices)};
}

std::optional<VisionInfo> vision_info(const Model& model, const TileLimits& limits) {
  if (!model.vision) return {};
  const VisionSpec& vision = *model.vision;
  return VisionInfo{std::string(name_of(vision.compute_type)), vision.layout(), vision.tiling, limits};
}

std::size_t host_bytes() { return static_cast<std::size_t>(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE); }

}  // namespace

/// All that holds the device's memory, each part ahead of those that use it.
struct Engine::Resident {
  std::unique_ptr<Device> device;
  SoleRank communicator;
  std::unique_ptr<Decoder> decoder;
  /// Null for a model of text alone.
  std::unique_ptr<ImageEncoder> encoder;
  std::unique_ptr<StepRunner> runner;
};

std::unique_ptr<Engine> Engine::open(const std::filesystem::path& folder, const EngineOptions& options,
                                     const LoadProgress& progress) {
  validate(options);
  const Model model = open_model(folder, {.dtype = options.dtype,
                                          .model_format = options.model_format,
                                          .config_overrides = options.config_overrides,
                                          .rope_scaling_factor = options.rope_scaling_factor,
                                          .language_model_only = options.language_model_only});
  return std::make_unique<Engine>(model, choose_device(options), options, progress);
}

Engine::Engine(const Model& model, ChosenDevice chosen, const EngineOptions& options, const LoadProgress& progress)
    : resident_(std::make_unique<Resident>()) {
  resident_->device = std::move(chosen.device);
  Device& device = *resident_->device;
  const DecoderShape& shape = model.decoder.shape;
  std::unique_ptr<WeightLoader> loader = device.create_loader();
  resident_->decoder = std::make_unique<Decoder>(model.decoder, device, *loader, resident_->communicator);
  Decoder& decoder = *resident_->decoder;
  std::optional<ImageLayout> images;
  if (model.vision) {
    resident_->encoder = std::make_unique<ImageEncoder>(*model.vision, device, *loader, resident_->communicator);
    images = model.vision->layout();
  }
  ImageEncoder* const encoder = resident_->encoder.get();

  const auto step_bytes = [&](const SchedulerLimits& limits, int session_len) {
    const StepCapacity most(device, shape, limits, session_len);
    return most.device_bytes() + decoder.activation_bytes(decoder_limits(most)) +
           (most.tiles.batch > 0 ? encoder->activation_bytes(most.tiles) : 0) +
           device.workspace_bytes(step_limits(most, decoder, encoder));
  };
  const MemoryFacts facts{.device = device.description(),
                          .is_cpu = chosen.is_cpu,
                          .free_bytes = device.free_bytes(),
                          .weight_bytes = loader->device_bytes(),
                          .page_bytes = device.page_bytes(decoder.attention_shape()) + kPageTokenBytes,
                          .context_limit = model.context_limit,
                          .step_bytes = step_bytes,
                          .tower_tokens = encoder != nullptr ? encoder->tokens() : 0,
                          .images = images.value_or(ImageLayout{})};
  const MemoryPlan plan = plan_memory(facts, options);
  const SchedulerLimits& limits = plan.limits;

  loader->load(progress ? progress : [](std::uint64_t, std::uint64_t) {});
  loader.reset();
  const StepCapacity capacity(device, shape, limits, plan.session_len);
  device.reserve(step_limits(capacity, decoder, encoder));
  decoder.allocate(decoder_limits(capacity));
  resident_->runner = std::make_unique<StepRunner>(device, decoder, encoder, capacity, limits.pages);

  if (!plan.notice.empty()) chosen.notices.push_back(plan.notice);
  if (plan.session_len > model.context_limit) {
    chosen.warnings.push_back(concat("session_len is ", plan.session_len, ", but the model was made for ",
                                     model.context_limit, " tokens at most. Answers beyond that may be poor."));
  }
  info_ = {.family = model.family,
           .variant = model.variant,
           .vision = vision_info(model, limits.tiles),
           .model_format = model.format,
           .dtype = std::string(name_of(model.decoder.compute_type)),
           .device = facts.device,
           .vocab_size = shape.vocabulary,
           .hidden_size = shape.width,
           .session_len = plan.session_len,
           .max_batch_size = limits.sequences,
           .weight_bytes = facts.weight_bytes,
           .cache_bytes = facts.page_bytes * limits.pages,
           .cache_tokens = limits.pages * kPageTokens,
           .notices = std::move(chosen.notices),
           .warnings = std::move(chosen.warnings)};
  context_ = {.vocabulary = shape.vocabulary,
              .width = shape.width,
              .session_len = plan.session_len,
              .host_bytes = host_bytes(),
              .compute_type = model.decoder.compute_type,
              .rope = model.decoder.rope,
              .images = images,
              .picture_area = limits.tiles.picture_area};
  loop_ = std::make_unique<StepLoop>(*resident_->runner, limits, device.is_asynchronous(), outbox_);
}

Engine::~Engine() { close(); }

std::vector<RequestId> Engine::submit(std::vector<Request> requests) {
  std::vector<RequestId> ids;
  std::vector<std::shared_ptr<Job>> jobs;
  std::vector<Update> refusals;
  for (Request& request : requests) {
    const RequestId id = ids.emplace_back(next_id_++);
    try {
      jobs.push_back(std::make_shared<Job>(id, std::move(request), context_));
    } catch (const InvalidArgumentError& error) {
      const bool too_long = dynamic_cast<const ContextLengthError*>(&error) != nullptr;
      Update& refusal = refusals.emplace_back();
      refusal.request_id = id;
      refusal.fail(too_long ? ErrorCode::context_length_exceeded : ErrorCode::invalid_request, error.what());
    }
  }
  loop_->add(std::move(jobs));
  outbox_.post(refusals);
  return ids;
}

void Engine::supply_mask(RequestId id, TokenMask mask) {
  validate(mask, context_);
  loop_->supply_mask(id, std::move(mask));
}

void Engine::abandon(RequestId id) {
  outbox_.ignore(id);
  cancel(id);
}

void Engine::close() {
  const std::lock_guard lock(closing_);
  loop_->stop();
  resident_.reset();
  outbox_.close();
}

}  // namespace tailrace
