#include "engine/worker/model_shard.h"

namespace tailrace {

ModelShard::ModelShard(const Model& model, const DeviceSizes& device, const Communicator& communicator,
                       WeightList& weights)
    : device_(device),
      communicator_(communicator),
      shape_(model.decoder.shape),
      context_limit_(model.context_limit),
      images_(model.vision ? model.vision->layout() : ImageLayout{}),
      route_shape_(communicator.rank() == 0 ? model.routes : RouteShape{}),
      decoder_(model.decoder, {device, weights, {communicator.rank(), communicator.ranks()}}) {
  const LayerSetup setup{device, weights, {communicator.rank(), communicator.ranks()}};
  if (model.vision) encoder_ = std::make_unique<ImageEncoder>(*model.vision, setup);
  const std::size_t target_bytes = weights.device_bytes();
  if (model.drafter) {
    learned_drafts_ = model.drafter->drafts;
    drafting_sequences_ = most_drafting_sequences(*model.drafter);
    reads_next_token_ = model.drafter->kind != DrafterKind::block;
    decoder_.tap({model.drafter->taps});
    if (communicator.rank() == 0) drafter_.emplace(*model.drafter, model.decoder, decoder_, setup);
  }
  weight_bytes_ = weights.device_bytes();
  drafter_bytes_ = weight_bytes_ - target_bytes;
}

void ModelShard::continue_from(ModelShard& earlier) {
  encoder_ = std::move(earlier.encoder_);
  if (drafter_) drafter_->take_cache(*earlier.drafter_);
}

Needs ModelShard::needs(const StepCapacity& most) const {
  Needs needs{most.rows, most.sequences, most.logit_rows, most.vocabulary};
  needs.draft_rows = most.draft_rows;
  decoder_.declare(needs);
  if (drafter_) drafter_->declare(needs);
  if (encoder_ && most.tiles.batch > 0) encoder_->declare(needs, most.tiles);
  return needs;
}

CommunicatorLimits ModelShard::communicator_limits(const Needs& needs, const TileLimits& tiles) const {
  CommunicatorLimits limits = decoder_.communicator_limits(needs);
  if (encoder_ && tiles.batch > 0) limits.passed_values = encoder_->passed_values(tiles);
  return limits;
}

Rows ModelShard::embeddings(const StepCapacity& most) const {
  const int table_rows = most.tiles.slots > 0 ? kSeparatorRows + most.tiles.slots * most.tiles.rows : 0;
  return {nullptr, DType::f32, communicator_.rank() == 0 ? most.rows + table_rows : 0, most.hidden_size};
}

StatePool ModelShard::states(int max_drafts) const {
  StatePool pool = decoder_.state_layout();
  pool.drafts = max_drafts;
  return pool;
}

std::size_t ModelShard::history_page_bytes() const {
  return kHistoryPageBytes + route_shape_.bytes(kPageTokens) +
         (drafter_ ? device_.page_bytes(drafter_->attention_shape()) : 0);
}

// A page may also have scratch memory, which does not grow with its layers.
std::size_t ModelShard::stored_bytes(const AttentionShape& shape) const {
  AttentionShape doubled = shape;
  doubled.layers *= 2;
  return device_.page_bytes(doubled) - device_.page_bytes(shape);
}

std::size_t ModelShard::step_bytes(const SchedulerLimits& limits) const {
  const StepCapacity most = capacity(limits);
  const Needs all = needs(most);
  return most.input_bytes() + most.result_bytes() + most.slot_bytes() + embeddings(most).bytes() +
         most.drafts().bytes() + route_shape_.bytes(most.rows) + history_page_bytes() * limits.spare_history_pages() +
         decoder_.activation_bytes(all) + (drafter_ ? drafter_->activation_bytes(all) : 0) +
         (encoder_ && most.tiles.batch > 0 ? encoder_->activation_bytes(most.tiles) : 0) +
         device_.workspace_bytes(all) + communicator_.scratch_bytes(communicator_limits(all, most.tiles));
}

MemoryFacts ModelShard::facts() const {
  const SchedulerLimits layout{.table_windows = decoder_.cache_layout().table_windows};
  const std::size_t pool_page_bytes = has_heads() ? device_.page_bytes(decoder_.attention_shape()) : 0;
  MemoryFacts facts{.device = device_.description(),
                    .traits = device_.traits(),
                    .free_bytes = device_.free_bytes(),
                    .weight_bytes = weight_bytes_,
                    .page_bytes = pool_page_bytes * layout.tables() + history_page_bytes() * layout.history_per_page(),
                    .context_limit = context_limit_,
                    .step_bytes = [this](const SchedulerLimits& limits) { return step_bytes(limits); },
                    .tower_tokens = encoder_ ? encoder_->tokens() : 0,
                    .images = images_,
                    .table_windows = layout.table_windows,
                    .drafter_bytes = drafter_bytes_,
                    .reads_next_token = reads_next_token_};
  const std::size_t stored_history =
      kHistoryPageBytes + route_shape_.bytes(kPageTokens) + (drafter_ ? stored_bytes(drafter_->attention_shape()) : 0);
  facts.host_page_bytes = (has_heads() ? stored_bytes(decoder_.attention_shape()) * layout.tables() : 0) +
                          stored_history * layout.history_per_page();
  if (decoder_.state_layout().layers > 0)
    facts.state_bytes = [this](int drafts) { return states(drafts).state_bytes(); };
  return facts;
}

}  // namespace tailrace
