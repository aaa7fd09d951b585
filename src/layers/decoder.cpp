#include "layers/decoder.h"

#include <algorithm>
#include <map>

#include "device/adapters.h"
#include "device/drafting.h"
#include "device/grid.h"
#include "device/residual.h"

namespace tailrace {
namespace {

std::vector<int> cache_windows(const DecoderSpec& spec) {
  std::vector<int> windows;
  for (const SublayerSpec* sublayer : spec.sublayers()) {
    if (const std::optional<CacheSpec> cache = sublayer->cache(); cache && !cache->is_borrowed) {
      windows.push_back(cache->window);
    }
  }
  return windows;
}

/// A wide layer's room in a page over an ordinary one's, on the rank where that is largest. 1 unless a model has both.
Ratio wide_layer_size(const DecoderSpec& spec, int all_ranks) {
  const AttentionSpec* wide = nullptr;
  const AttentionSpec* ordinary = nullptr;
  for (const SublayerSpec* sublayer : spec.sublayers()) {
    if (const auto* found = std::get_if<AttentionSpec>(&sublayer->body)) (found->is_wide ? wide : ordinary) = found;
  }
  if (wide == nullptr || ordinary == nullptr) return {};
  const int ranks = spec.ranks_with_cache(all_ranks);
  Ratio largest{0, 1};
  for (int rank = 0; rank < ranks; ++rank) {
    const CacheSpec cache = wide->shard({rank, ranks}).cache();
    const Ratio size{cache.heads.kv_heads * cache.wide_units, ordinary->shard({rank, ranks}).heads.kv_heads};
    if (size.above * largest.below > largest.above * size.below) largest = size;
  }
  return largest;
}

/// Beside quantised layers, a 16-bit head is a large share of all that a token reads.
bool shortlists_head(const DecoderSpec& spec) {
  return spec.numerics.head_shortlist && std::ranges::any_of(spec.sublayers(), [](const SublayerSpec* sublayer) {
           return is_quantized(*sublayer->matrices().back());
         });
}

}  // namespace

Decoder::Decoder(const DecoderSpec& spec, const LayerSetup& setup)
    : shard_(setup.shard),
      shape_(spec.shape),
      cache_layout_(cache_windows(spec), spec.numerics.cache_bits, wide_layer_size(spec, setup.shard.ranks)),
      attention_shape_{
          .layers = cache_layout_.layers_per_page, .compute_type = spec.compute_type, .numerics = spec.numerics},
      rope_table_(spec.rope),
      second_rope_table_(spec.second_rope.value_or(RopeSettings{})),
      activation_type_(setup.device.activation_type(spec.compute_type)),
      token_edges_(vocabulary_edges(shape_.vocabulary, shard_.ranks)),
      has_lora_(!spec.lora.adapters.empty()),
      adapts_images_(!spec.lora.image.pairs.empty()),
      ends_in_cache_(spec.layers.back().back().cache().has_value()),
      has_joint_norms_(spec.has_joint_norms()),
      logit_cap_(spec.logit_cap) {
  const auto add_table = [&](const MatrixSource& whole, bool is_head) {
    MatrixSource own = take_outputs(whole, {share_of(shape_.vocabulary, kShardOutputUnit, shard_)});
    own.shortlisted = is_head && shortlists_head(spec);
    return setup.weights.add_matrix(own, spec.compute_type);
  };
  const bool is_tied = spec.head.slices.empty();
  embeddings_ = add_table(spec.embeddings, is_tied);
  if (spec.layer_inputs) layer_inputs_.emplace(*spec.layer_inputs, spec.compute_type, setup);
  add_sublayers(spec, setup);
  if (spec.norms_outputs()) normed_residual_.emplace(spec, setup.weights);
  final_norm_ = add_norm(spec.final_norm, setup.weights);
  head_ = is_tied ? embeddings_ : add_table(spec.head, true);
}

void Decoder::add_sublayers(const DecoderSpec& spec, const LayerSetup& setup) {
  SublayerSetup own{setup.weights, spec.compute_type, activation_type_, spec.lora, spec.numerics.batch_invariant};
  std::map<int, const ExpertSet*> banks;
  own.banks = &banks;
  auto next_place = cache_layout_.layers.begin();
  std::map<int, PagedLayer> last_by_window;
  for (const LayerSpec& layer : spec.layers) layer_starts_.push_back(layer_starts_.back() + layer.size());
  for (const SublayerSpec& part : spec.sharded_sublayers(shard_)) {
    if (const std::optional<CacheSpec> cache = part.cache()) {
      if (!cache->is_borrowed) last_by_window[cache->window] = *next_place++;
      own.paged = last_by_window.at(cache->window);
      if (cache->wide_units == 0) {
        attention_shape_.query_heads = cache->heads.query_heads;
        attention_shape_.kv_heads = cache->heads.kv_heads;
        attention_shape_.head_dim = cache->heads.head_dim;
      } else if (attention_shape_.query_heads == 0) {
        attention_shape_.kv_heads = cache->heads.kv_heads * cache->wide_units;
        attention_shape_.head_dim = cache->heads.head_dim / 2;
      }
    }
    if (const auto* lender = std::get_if<AttentionSpec>(&part.body); lender && lender->sharing == KvSharing::lends) {
      lent_widths_[lender->window != 0 ? 1 : 0] = lender->kv_width();
    }
    if (const auto* recurrent = std::get_if<DeltaNetSpec>(&part.body)) {
      own.state_layer = states_.layers++;
      states_.shape = recurrent->heads;
      states_.activation_type = own.activation_type;
    }
    while (layer_starts_[own.layer + 1] <= sublayers_.size()) ++own.layer;
    sublayers_.push_back(part.create(own));
  }
}

void Decoder::declare(Needs& needs) const {
  needs.attention = attention_shape_;
  needs.cache_groups = static_cast<int>(cache_layout_.group_windows.size());
  for (const auto& sublayer : sublayers_) sublayer->declare(needs);
  if (layer_inputs_) layer_inputs_->declare(needs);
  needs.matrices.push_back({head_.get(), needs.sample_rows});
}

CommunicatorLimits Decoder::communicator_limits(const Needs& needs) const {
  int part_width = 0;
  for (int rank = 0; rank < shard_.ranks; ++rank) {
    part_width = std::max(part_width, token_edges_[rank + 1] - token_edges_[rank]);
  }
  const bool is_invariant = attention_shape_.numerics.batch_invariant;
  return {.rows = needs.rows,
          .width = std::max(shape_.hidden_size, layer_inputs_ ? layer_inputs_->width() : 0),
          .joined_rows = needs.sample_rows,
          .joined_width = shape_.vocabulary,
          .part_width = part_width,
          .term_type = is_invariant ? DType::f32 : attention_shape_.compute_type,
          .batch_invariant = is_invariant};
}

Decoder::Buffers Decoder::carve(Arena& arena, const Needs& needs) const {
  return {.residual = arena.take_rows(DType::f32, needs.rows, shape_.hidden_size),
          .gathered = arena.take_rows(DType::f32, needs.sample_rows, shape_.hidden_size),
          .hidden_states = arena.take_rows(DType::f32, needs.sample_rows, shape_.hidden_size),
          .logits = arena.take_rows(DType::f32, needs.sample_rows, shape_.vocabulary),
          .own_logits = arena.take_rows(DType::f32, shard_.ranks > 1 ? needs.sample_rows : 0, head_->outputs()),
          .rope_table = arena.take_rows(DType::i32, 1, static_cast<int>(rope_table_.words().size())),
          .second_rope_table = arena.take_rows(DType::i32, 1, static_cast<int>(second_rope_table_.words().size())),
          .copies = normed_residual_ ? normed_residual_->carve(arena, needs.rows) : NormedResidual::Copies{},
          .layer_inputs = arena.take_rows(DType::f32, needs.rows, layer_inputs_ ? layer_inputs_->width() : 0),
          .lent = {arena.take_rows(activation_type_, needs.rows, lent_widths_[0]),
                   arena.take_rows(activation_type_, needs.rows, lent_widths_[1])},
          .sublayers = arena.take_arena(needs.sublayer_bytes)};
}

std::size_t Decoder::activation_bytes(const Needs& needs) const {
  Arena arena;
  carve(arena, needs);
  return arena.bytes();
}

void Decoder::allocate(const Placement& placement, const Needs& needs) {
  placement_ = placement;
  memory_ = placement.device->allocate(activation_bytes(needs));
  Arena arena(memory_.get());
  buffers_ = carve(arena, needs);
  const auto upload = [&](const RopeTable& table, const Rows& copy) {
    if (copy.width > 0) placement.device->upload(copy.data, table.words().data(), copy.bytes());
    return table.over(copy.data);
  };
  rope_ = upload(rope_table_, buffers_.rope_table);
  second_rope_ = upload(second_rope_table_, buffers_.second_rope_table);
  second_rope_.is_second = true;
  plans_second_rope_ = needs.has_second_rope;
}

LoraRows Decoder::lora_rows(std::span<const BatchRow> rows) const {
  return has_lora_ || adapts_images_ ? find_lora_rows(rows, adapts_images_) : LoraRows{};
}

StepContext Decoder::begin(const Batch& batch, KvCache* cache, const LoraRows& lora, const Rows& residual) const {
  Device& device = *placement_.device;
  const StepExtras extras{second_rope_, first_rows(buffers_.layer_inputs, batch.row_count), buffers_.lent,
                          placement_.communicator, route_log_};
  const StepContext step{device, shard_.rank == 0, batch, cache, rope_, lora.span, buffers_.sublayers, states_, extras};
  if (lora.span.count > 0) device.adapter_ops().plan(batch.rows + lora.span.first, lora.span.count, lora.image_runs);
  device.embed(*embeddings_, token_edges_[shard_.rank], batch, residual);
  placement_.communicator->all_reduce(residual);
  if (normed_residual_) normed_residual_->start(step, buffers_.copies, residual);
  if (layer_inputs_) layer_inputs_->compute(step, residual, extras.layer_inputs);
  if (attention_shape_.query_heads > 0) device.plan_attention(batch, *cache, rope_, cache_layout_.group_windows);
  if (plans_second_rope_) device.plan_second_rope(batch, *cache, second_rope_);
  return step;
}

void Decoder::forward(const Batch& batch, KvCache* cache, const LoraRows& lora, std::optional<ReadRows> read_rows) {
  const Rows residual = first_rows(buffers_.residual, batch.row_count);
  const StepContext step = begin(batch, cache, lora, residual);
  const bool taps_end = std::ranges::count(taps_.layers, std::ssize(layer_starts_) - 1) > 0;
  const bool last_skips_rows = read_rows && read_rows->count <= std::min(residual.count - 1, buffers_.gathered.count) &&
                               !ends_in_cache_ && lora.span.count == 0 && !taps_end && route_log_.rows == nullptr;
  for (std::size_t index = 0; index < sublayers_.size(); ++index) {
    copy_taps(index, residual);
    if (normed_residual_) {
      normed_residual_->run(index, *sublayers_[index], step, buffers_.copies, residual);
      continue;
    }
    if (last_skips_rows && index + 1 == sublayers_.size()) {
      const Rows read = gather(read_rows->indices, read_rows->count);
      if (read.count > 0) sublayers_[index]->run(step, read);
      placement_.device->scatter_rows(read, read_rows->indices, residual);
    } else {
      sublayers_[index]->run(step, residual);
    }
    add_deepstack(index + 1, batch, residual);
    // `add_terms` builds on the last sum, which joint norms replace with their own.
    if (has_joint_norms_) {
      placement_.communicator->all_reduce(residual);
    } else {
      placement_.communicator->add_terms(residual);
    }
  }
  copy_taps(sublayers_.size(), residual);
}

void Decoder::copy_taps(std::size_t next, const Rows& residual) const {
  int column = taps_.features.width - static_cast<int>(taps_.layers.size()) * residual.width;
  for (const int layer : taps_.layers) {
    if (layer_starts_[layer] == next && taps_.features.count > 0) {
      placement_.device->draft_ops().place_columns(residual, first_rows(taps_.features, residual.count), column);
    }
    column += residual.width;
  }
}

void Decoder::add_deepstack(std::size_t next, const Batch& batch, const Rows& residual) const {
  if (batch.embeddings.count <= deepstack_.first_row) return;
  for (std::size_t layer = 0; layer < deepstack_.tables.size(); ++layer) {
    if (layer_starts_[layer + 1] != next) continue;
    placement_.device->grid_ops().add_features(batch.rows, deepstack_.first_row, deepstack_.tables[layer], residual);
  }
}

Rows Decoder::gather(const std::int32_t* row_indices, int count) const {
  const Rows gathered = first_rows(buffers_.gathered, count);
  placement_.device->gather_rows(buffers_.residual, row_indices, gathered);
  return gathered;
}

Rows Decoder::logits(const std::int32_t* row_indices, int count, const SampleRow* samples, const std::uint32_t* masks,
                     const Batch& batch) {
  const Rows result = first_rows(buffers_.logits, count);
  const bool is_sharded = shard_.ranks > 1;
  const Rows own = is_sharded ? first_rows(buffers_.own_logits, count) : result;
  placement_.device->linear(gather(row_indices, count), *head_, own,
                            {.norm = &final_norm_,
                             .samples = samples,
                             .head_part = {token_edges_[shard_.rank], shape_.vocabulary, masks, batch}});
  if (logit_cap_ != 0) placement_.device->residual_ops().cap_logits(own, logit_cap_);
  if (is_sharded) placement_.communicator->join_columns(own, token_edges_, result);
  return result;
}

Rows Decoder::hidden_states(const std::int32_t* row_indices, int count) {
  const Rows result = first_rows(buffers_.hidden_states, count);
  placement_.device->normalize(gather(row_indices, count), final_norm_, result);
  return result;
}

Rows Decoder::all_hidden_states(int count) {
  const Rows rows = first_rows(buffers_.residual, count);
  placement_.device->normalize(rows, final_norm_, rows);
  return rows;
}

}  // namespace tailrace
