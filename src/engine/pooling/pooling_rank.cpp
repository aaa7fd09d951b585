#include "engine/pooling/pooling_rank.h"

#include <algorithm>

#include "engine/worker/rank.h"

namespace tailrace {

PoolingRank::Inputs::Inputs(Arena& arena, int row_count, int text_count)
    : rows(arena.take<BatchRow>(row_count)),
      sequences(arena.take<BatchSequence>(text_count)),
      texts(arena.take<PackedText>(text_count)),
      tiles(arena.take<TextTile>(row_count / kTextTileQueries + text_count)) {}

PoolingRank::PoolingRank(const PoolingModel& model, const PoolingRecipe& recipe, const DeviceSizes& device,
                         const Communicator& communicator, WeightList& weights)
    : device_(device),
      communicator_(communicator),
      vocabulary_(model.vocabulary),
      unpooled_token_(recipe.unpooled_token) {
  if (model.encoder) {
    encoder_.emplace(*model.encoder, LayerSetup{device, weights});
    padding_token_ = model.encoder->padding_token;
    has_types_ = model.encoder->types.shape.front() > 1;
  }
  if (model.decoder) {
    decoder_.emplace(*model.decoder, LayerSetup{device, weights, {communicator.rank(), communicator.ranks()}});
    rope_ = model.decoder->rope;
  }
  if (encoder_ || communicator.rank() == 0) head_.emplace(model.head, weights);
  weight_bytes_ = weights.device_bytes();
}

PoolingRank::~PoolingRank() {
  if (slots_.front().fence) drain(*slots_.front().fence);
}

std::size_t PoolingRank::input_bytes(const PoolingLimits& limits) {
  Arena arena;
  [[maybe_unused]] const Inputs inputs(arena, limits.rows(), limits.texts);
  return arena.bytes();
}

Needs PoolingRank::needs(const PoolingLimits& limits) const {
  Needs all{.rows = limits.rows(), .sequences = limits.texts, .sample_rows = 1, .vocabulary = vocabulary_};
  if (encoder_) encoder_->declare(all);
  if (decoder_) decoder_->declare(all);
  return all;
}

int PoolingRank::page_tables() const {
  return decoder_ ? static_cast<int>(decoder_->cache_layout().table_windows.size()) : 0;
}

PoolingRank::Buffers PoolingRank::carve(Arena& arena, const PoolingLimits& limits) const {
  const std::size_t state_bytes = decoder_ && has_states() ? decoder_->state_layout().state_bytes() : 0;
  return {.inputs = arena.take<std::byte>(input_bytes(limits)),
          .pages = arena.take<std::int32_t>(static_cast<std::size_t>(limits.blocks) * (1 + page_tables())),
          .states = arena.take<std::byte>(state_bytes * limits.texts),
          .encoder = arena.take_arena(encoder_ ? needs(limits).sublayer_bytes : 0),
          .head = arena.take_arena(head_ ? head_->scratch_bytes(limits.texts) : 0)};
}

std::size_t PoolingRank::step_bytes(const PoolingLimits& limits) const {
  const Needs all = needs(limits);
  Arena arena;
  carve(arena, limits);
  const std::size_t bytes = arena.bytes() + device_.workspace_bytes(all);
  if (!decoder_) return bytes;
  const std::size_t page_bytes = all.attention.kv_heads > 0 ? device_.page_bytes(all.attention) : 0;
  return bytes + decoder_->activation_bytes(all) + page_bytes * limits.blocks * page_tables() +
         communicator_.scratch_bytes(decoder_->communicator_limits(all));
}

void PoolingRank::allocate(const Placement& placement, const PoolingLimits& limits) {
  placement_ = placement;
  Device& device = *placement.device;
  const Needs all = needs(limits);
  device.reserve(all);
  Arena sized;
  carve(sized, limits);
  memory_ = device.allocate(sized.bytes());
  Arena arena(memory_.get());
  buffers_ = carve(arena, limits);
  for (Slot& slot : slots_) {
    slot.inputs = device.allocate_staging(input_bytes(limits));
    slot.vectors = device.allocate_staging(sizeof(float) * limits.texts * (head_ ? head_->width() : 1));
    slot.fence = device.create_fence();
  }
  if (!decoder_) return;

  placement.communicator->reserve(decoder_->communicator_limits(all));
  decoder_->allocate(placement, all);
  if (all.attention.kv_heads > 0) cache_ = device.create_cache(all.attention, limits.blocks * page_tables());
  if (has_states()) {
    StatePool states = decoder_->state_layout();
    states.memory = buffers_.states;
    decoder_->use_states(states);
  }
  // Every step deals out the same blocks from the first on. No page holds token ids.
  for (int block = 0; block < limits.blocks; ++block) {
    pages_.push_back(0);
    for (int table = 0; table < page_tables(); ++table) pages_.push_back(block * page_tables() + table);
  }
  device.upload(buffers_.pages, pages_.data(), pages_.size() * sizeof pages_.front());
}

void PoolingRank::stage_rows(std::span<const std::int32_t> tokens, int text, BatchRow* rows) const {
  int position = padding_token_;
  auto later = static_cast<int>(tokens.size());
  for (const std::int32_t token : tokens) {
    *rows++ = {.token = token,
               .position = token == padding_token_ ? padding_token_ : ++position,
               .sequence = text,
               .sees_ahead = --later};
  }
}

PackedTexts PoolingRank::stage(const PoolingStep& step, const Inputs& inputs) const {
  PackedTexts packed;
  int first_row = 0;
  int first_block = 0;
  for (const auto& [job, first, count] : step.parts) {
    const PoolingRequest& request = job->request;
    for (int index = first; index < first + count; ++index, ++packed.count) {
      const std::vector<std::int32_t>& tokens = request.texts[index];
      const auto length = static_cast<int>(tokens.size());
      int end = length;
      while (end > 1 && tokens[end - 1] == unpooled_token_) --end;
      stage_rows(tokens, packed.count, inputs.rows + first_row);
      inputs.texts[packed.count] = {
          .first_row = first_row,
          .rows = length,
          .second_start = has_types_ && !request.second_starts.empty() ? request.second_starts[index] : length,
          .first_pooled = std::min(request.prompt_tokens, end - 1),
          .end_pooled = end};
      inputs.sequences[packed.count] = {.first_row = first_row,
                                        .rows = length,
                                        .length = length,
                                        .first_block = first_block,
                                        .rope_log2_stretch = rope_.log2_stretch(length),
                                        .states = {.state = packed.count, .source = packed.count}};
      first_row += length;
      first_block += ceil_div(length, kPageTokens);
    }
  }
  for (const bool is_long : {true, false}) {
    packed.long_tiles = packed.tile_count;
    for (const PackedText& text : std::span(inputs.texts, packed.count)) {
      if ((text.rows > kTextTileQueries) != is_long) continue;
      for (int query = 0; query < text.rows; query += kTextTileQueries) {
        inputs.tiles[packed.tile_count++] = {text.first_row, text.rows, query};
      }
    }
  }
  return packed;
}

void PoolingRank::launch(const PoolingStep& step) {
  Device& device = *placement_.device;
  Slot& slot = slots_[launched_++ % kSlots];
  Arena on_host(slot.inputs.get());
  PackedTexts texts = stage(step, Inputs(on_host, step.rows, step.texts));
  device.upload(buffers_.inputs, slot.inputs.get(), on_host.bytes());

  Arena on_device(buffers_.inputs);
  const Inputs inputs(on_device, step.rows, step.texts);
  texts.texts = inputs.texts;
  texts.tiles = inputs.tiles;
  const Batch batch{.row_count = step.rows,
                    .sequence_count = step.texts,
                    .rows = inputs.rows,
                    .sequences = inputs.sequences,
                    .pages = buffers_.pages,
                    .embeddings = {},
                    .page_columns = 1 + page_tables()};
  Rows rows;
  if (encoder_) rows = encoder_->forward(device, batch, texts, buffers_.encoder);
  if (decoder_) {
    decoder_->forward(batch, cache_.get());
    rows = decoder_->all_hidden_states(step.rows);
  }
  if (head_) {
    const Rows vectors = head_->run(device, rows, texts, buffers_.head);
    device.download(slot.vectors.get(), vectors.data, vectors.bytes());
  }
  slot.fence->record();
}

const float* PoolingRank::collect() {
  const Slot& slot = slots_[collected_++ % kSlots];
  slot.fence->wait();
  return reinterpret_cast<const float*>(slot.vectors.get());
}

}  // namespace tailrace
