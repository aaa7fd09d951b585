#include "layers/decoder.h"

#include <algorithm>

#include "device/adapters.h"
#include "device/drafting.h"
#include "device/grid.h"

namespace tailrace {
namespace {

std::vector<int> cache_windows(const DecoderSpec& spec) {
  std::vector<int> windows;
  for (const SublayerSpec* sublayer : spec.sublayers()) {
    if (const std::optional<CacheSpec> cache = sublayer->cache()) windows.push_back(cache->window);
  }
  return windows;
}

/// Beside quantised layers, a 16-bit head is a large share of all that a token reads.
bool shortlists_head(const DecoderSpec& spec) {
  return spec.numerics.head_shortlist && std::ranges::any_of(spec.sublayers(), [](const SublayerSpec* sublayer) {
           return is_quantized(*sublayer->matrices().back());
         });
}

/// Runs that hold all of `rows`, and any short gaps between them, since each run reads the weights again.
std::vector<RowSpan> runs_around(std::span<const std::int32_t> rows) {
  constexpr int kLongestGap = 32;
  std::vector<std::int32_t> in_order(rows.begin(), rows.end());
  std::ranges::sort(in_order);
  std::vector<RowSpan> runs;
  for (const int row : in_order) {
    if (runs.empty() || row - runs.back().end() > kLongestGap) runs.push_back({row, 0});
    runs.back().count = row + 1 - runs.back().first;
  }
  return runs;
}

}  // namespace

Decoder::Decoder(const DecoderSpec& spec, const LayerSetup& setup)
    : shard_(setup.shard),
      shape_(spec.shape),
      cache_layout_(cache_windows(spec), spec.numerics.cache_bits),
      attention_shape_{
          .layers = cache_layout_.layers_per_page, .compute_type = spec.compute_type, .numerics = spec.numerics},
      rope_table_(spec.rope),
      token_edges_(vocabulary_edges(shape_.vocabulary, shard_.ranks)),
      has_lora_(!spec.lora.adapters.empty()),
      adapts_images_(!spec.lora.image.pairs.empty()),
      ends_in_cache_(spec.layers.back().back().cache().has_value()) {
  const auto add_table = [&](const MatrixSource& whole, bool is_head) {
    MatrixSource own = take_outputs(whole, {share_of(shape_.vocabulary, kShardOutputUnit, shard_)});
    own.shortlisted = is_head && shortlists_head(spec);
    return setup.weights.add_matrix(own, spec.compute_type);
  };
  const bool is_tied = spec.head.slices.empty();
  embeddings_ = add_table(spec.embeddings, is_tied);

  SublayerSetup own{setup.weights, spec.compute_type, setup.device.activation_type(spec.compute_type), spec.lora,
                    spec.numerics.batch_invariant};
  auto next_place = cache_layout_.layers.begin();
  for (const SublayerSpec& part : spec.sharded_sublayers(shard_)) {
    if (const std::optional<CacheSpec> cache = part.cache()) {
      own.paged = *next_place++;
      if (cache->wide_units == 0) {
        attention_shape_.query_heads = cache->heads.query_heads;
        attention_shape_.kv_heads = cache->heads.kv_heads;
        attention_shape_.head_dim = cache->heads.head_dim;
      } else if (attention_shape_.query_heads == 0) {
        attention_shape_.kv_heads = cache->heads.kv_heads * cache->wide_units;
        attention_shape_.head_dim = cache->heads.head_dim / 2;
      }
    }
    if (const auto* recurrent = std::get_if<DeltaNetSpec>(&part.body)) {
      own.state_layer = states_.layers++;
      states_.shape = recurrent->heads;
      states_.activation_type = own.activation_type;
    }
    sublayers_.push_back(part.create(own));
  }
  for (const LayerSpec& layer : spec.layers) layer_starts_.push_back(layer_starts_.back() + layer.size());
  final_norm_ = add_norm(spec.final_norm, setup.weights);
  head_ = is_tied ? embeddings_ : add_table(spec.head, true);
}

void Decoder::declare(Needs& needs) const {
  needs.attention = attention_shape_;
  needs.cache_groups = static_cast<int>(cache_layout_.group_windows.size());
  for (const auto& sublayer : sublayers_) sublayer->declare(needs);
  needs.matrices.push_back({head_.get(), needs.sample_rows});
}

CommunicatorLimits Decoder::communicator_limits(const Needs& needs) const {
  int part_width = 0;
  for (int rank = 0; rank < shard_.ranks; ++rank) {
    part_width = std::max(part_width, token_edges_[rank + 1] - token_edges_[rank]);
  }
  const bool is_invariant = attention_shape_.numerics.batch_invariant;
  return {.rows = needs.rows,
          .width = shape_.hidden_size,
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
  placement.device->upload(buffers_.rope_table.data, rope_table_.words().data(), buffers_.rope_table.bytes());
  rope_ = rope_table_.over(buffers_.rope_table.data);
}

LoraRows Decoder::lora_rows(std::span<const BatchRow> rows) const {
  return has_lora_ || adapts_images_ ? find_lora_rows(rows, adapts_images_) : LoraRows{};
}

void Decoder::forward(const Batch& batch, KvCache* cache, const LoraRows& lora,
                      std::optional<std::span<const std::int32_t>> read_rows) {
  Device& device = *placement_.device;
  const Rows residual = first_rows(buffers_.residual, batch.row_count);
  if (lora.span.count > 0) device.adapter_ops().plan(batch.rows + lora.span.first, lora.span.count, lora.image_runs);
  device.embed(*embeddings_, token_edges_[shard_.rank], batch, residual);
  placement_.communicator->all_reduce(residual);
  if (attention_shape_.query_heads > 0) device.plan_attention(batch, *cache, rope_, cache_layout_.group_windows);

  const StepContext step{device, shard_.rank == 0, batch, cache, rope_, lora.span, buffers_.sublayers, states_};
  const bool taps_end = std::ranges::count(taps_.layers, std::ssize(layer_starts_) - 1) > 0;
  const bool last_skips_rows = read_rows && !ends_in_cache_ && lora.span.count == 0 && !taps_end;
  for (std::size_t index = 0; index < sublayers_.size(); ++index) {
    copy_taps(index, residual);
    if (last_skips_rows && index + 1 == sublayers_.size()) {
      for (const RowSpan run : runs_around(*read_rows)) sublayers_[index]->run(step, run.of(residual));
    } else {
      sublayers_[index]->run(step, residual);
    }
    add_deepstack(index + 1, batch, residual);
    placement_.communicator->add_terms(residual);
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

Rows Decoder::logits(const std::int32_t* row_indices, int count, const SampleRow* samples, const std::uint32_t* masks) {
  const Rows result = first_rows(buffers_.logits, count);
  const bool is_sharded = shard_.ranks > 1;
  const Rows own = is_sharded ? first_rows(buffers_.own_logits, count) : result;
  placement_.device->linear(
      gather(row_indices, count), *head_, own,
      {.norm = &final_norm_, .samples = samples, .head_part = {token_edges_[shard_.rank], shape_.vocabulary, masks}});
  if (is_sharded) placement_.communicator->join_columns(own, token_edges_, result);
  return result;
}

Rows Decoder::hidden_states(const std::int32_t* row_indices, int count) {
  const Rows result = first_rows(buffers_.hidden_states, count);
  placement_.device->normalize(gather(row_indices, count), final_norm_, result);
  return result;
}

}  // namespace tailrace
