#include "layers/decoder.h"

#include <algorithm>

#include "base/memory_source.h"
#include "layers/activations.h"
#include "layers/cut.h"
#include "layers/experts.h"
#include "layers/lora.h"

namespace tailrace {
namespace {

/// Fewer rows than this cost less to take through the adapters than to multiply apart, which reads the weights again.
constexpr int kRowsWorthSplitting = 256;

StoredTensor zero_row(int width) {
  const auto bytes = std::make_shared<MemorySource>(std::vector<std::byte>(width * sizeof(float)));
  return {.name = "zeros", .source = bytes, .type = DType::f32, .shape = {width}};
}

/// Beside 4-bit layers, a 16-bit head is a large share of all that a token reads.
MatrixSource as_head(MatrixSource source, const DecoderSpec& part) {
  const auto is_quantized = [](const LayerSpec& layer) {
    const std::vector<MatrixSlice>& slices = typical_down(layer.mlp).slices;
    return !slices.empty() && slices.front().stored->format != WeightFormat::dense;
  };
  source.shortlisted = part.numerics.head_shortlist && std::ranges::any_of(part.layers, is_quantized);
  return source;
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

Decoder::Decoder(const DecoderSpec& spec, const Placement& placement, WeightLoader& loader)
    : Decoder(placement, cut_decoder(spec, placement.rank(), placement.ranks()), loader) {}

Decoder::Decoder(const Placement& placement, const DecoderSpec& part, WeightLoader& loader)
    : placement_(placement),
      shape_(part.shape),
      attention_shape_{static_cast<int>(part.layers.size()),
                       shape_.query_heads,
                       shape_.kv_heads,
                       shape_.head_size,
                       part.compute_type,
                       part.window,
                       part.numerics},
      rope_table_(part.rope),
      adapter_rank_(part.largest_adapter_rank()),
      token_edges_(vocabulary_edges(shape_.vocabulary, placement.ranks())),
      embeddings_(loader.add_matrix(part.head.slices.empty() ? as_head(part.embeddings, part) : part.embeddings,
                                    part.compute_type)),
      layers_(part.layers.size()),
      experts_(std::make_shared<Experts>(part, placement_, loader)) {
  for (int layer = 0; layer < attention_shape_.layers; ++layer) {
    if (shape_.query_heads > 0) layers_[layer].attention.emplace(part, layer, placement_, loader);
    if (shape_.mlp_width > 0 && !experts_->serve(layer)) layers_[layer].mlp.emplace(part, layer, placement_, loader);
  }
  if (shape_.query_heads == 0 || shape_.mlp_width == 0) zeros_ = loader.add_vector(zero_row(shape_.width));
  if (part.lora) loras_ = std::make_shared<Loras>(part, placement_, loader);
  final_norm_ = {loader.add_vector(part.final_norm), part.norm_epsilon};
  head_ = part.head.slices.empty() ? embeddings_ : loader.add_matrix(as_head(part.head, part), part.compute_type);
}

std::vector<MatrixUse> Decoder::matrix_uses(const DecoderLimits& limits) const {
  std::vector<MatrixUse> uses;
  for (const Layer& layer : layers_) {
    if (layer.attention) layer.attention->list_matrices(limits.rows, uses);
    if (layer.mlp) layer.mlp->list_matrices(limits.rows, uses);
  }
  if (loras_) loras_->list_matrices(limits.rows, uses);
  experts_->list_matrices(limits.rows, uses);
  uses.push_back({head_.get(), limits.logit_rows});
  return uses;
}

CommunicatorLimits Decoder::communicator_limits(const DecoderLimits& limits) const {
  int part_width = 0;
  for (int rank = 0; rank < placement_.ranks(); ++rank) {
    part_width = std::max(part_width, token_edges_[rank + 1] - token_edges_[rank]);
  }
  const bool is_invariant = attention_shape_.numerics.batch_invariant;
  return {.rows = limits.rows,
          .width = shape_.width,
          .joined_rows = limits.logit_rows,
          .joined_width = shape_.vocabulary,
          .part_width = part_width,
          .term_type = is_invariant ? DType::f32 : attention_shape_.compute_type,
          .batch_invariant = is_invariant};
}

Decoder::Activations Decoder::unplaced_activations(const DecoderLimits& limits) const {
  const DType type = placement_.device().activation_type(attention_shape_.compute_type);
  const int adapted_rows = adapter_rank_ > 0 ? limits.rows : 0;
  return {
      .residual = {nullptr, DType::f32, limits.rows, shape_.width},
      .qkv = {nullptr, type, limits.rows, attention_shape_.qkv_width()},
      .attended = {nullptr, type, limits.rows, attention_shape_.output_width()},
      .gated = {nullptr, type, limits.rows, shape_.mlp_width},
      .gathered = {nullptr, DType::f32, limits.logit_rows, shape_.width},
      .hidden_states = {nullptr, DType::f32, limits.logit_rows, shape_.width},
      .logits = {nullptr, DType::f32, limits.logit_rows, shape_.vocabulary},
      .own_logits = {nullptr, DType::f32, placement_.ranks() > 1 ? limits.logit_rows : 0, head_->outputs()},
      .rope_table = {nullptr, DType::i32, 1, static_cast<int>(rope_table_.words().size())},
      .reduced = {nullptr, type, adapted_rows, adapter_rank_},
      .addend = {nullptr, type, adapted_rows, std::max(attention_shape_.qkv_width(), shape_.mlp_width)},
      .up_addend = {nullptr, type, adapted_rows, shape_.mlp_width},
  };
}

std::size_t Decoder::activation_bytes(const DecoderLimits& limits) const {
  return bytes_together(unplaced_activations(limits).all()) + experts_->activation_bytes(limits.rows) +
         (loras_ ? loras_->scratch_bytes(limits.rows) : 0);
}

void Decoder::allocate(const DecoderLimits& limits) {
  Device& device = placement_.device();
  activations_ = unplaced_activations(limits);
  memory_ = allocate_together(device, activations_.all());
  device.upload(activations_.rope_table.data, rope_table_.words().data(), activations_.rope_table.bytes());
  rope_ = rope_table_.over(activations_.rope_table.data);
  experts_->allocate(limits.rows);
  if (loras_) loras_->allocate(limits.rows);
}

bool Decoder::names_a_lora(std::span<const BatchRow> rows) const {
  return loras_ && std::ranges::any_of(rows, [](const BatchRow& row) { return row.adapter >= kFirstLora; });
}

AdapterStep Decoder::adapter_step(const Batch& batch, RowSpan image_rows) const {
  if (adapter_rank_ == 0 || image_rows.count == 0) return {};
  const int first = image_rows.first < kRowsWorthSplitting ? 0 : image_rows.first;
  const int end = batch.row_count - image_rows.end() < kRowsWorthSplitting ? batch.row_count : image_rows.end();
  return {{first, end - first}, batch.rows + first, activations_.reduced, activations_.addend, activations_.up_addend};
}

void Decoder::sum_terms(const Rows& residual, bool has_term) const {
  if (!has_term) placement_.device().fill_rows(*zeros_, residual);
  placement_.communicator().add_terms(residual);
}

void Decoder::forward(const Batch& batch, KvCache* cache, RowSpan image_rows,
                      std::optional<std::span<const std::int32_t>> read_rows, bool has_lora_rows) {
  AdapterStep adapted = adapter_step(batch, image_rows);
  const Rows residual = first_rows(activations_.residual, batch.row_count);
  const Rows qkv = first_rows(activations_.qkv, batch.row_count);
  const Rows attended = first_rows(activations_.attended, batch.row_count);
  const Rows gated = first_rows(activations_.gated, batch.row_count);

  if (has_lora_rows) loras_->plan(batch);
  placement_.device().embed(*embeddings_, token_edges_[placement_.rank()], batch, residual);
  placement_.communicator().all_reduce(residual);
  if (cache != nullptr) placement_.device().plan_attention(batch, *cache, rope_);
  for (std::size_t layer = 0; layer < layers_.size(); ++layer) {
    const auto& [attention, mlp] = layers_[layer];
    if (has_lora_rows) adapted.lora = loras_->layer(layer);
    if (cache != nullptr) attention->write_term(residual, {batch, *cache, rope_, qkv, attended}, adapted);
    sum_terms(residual, attention.has_value());
    const bool is_routed = experts_->serve(layer);
    const bool skips_rows = layer + 1 == layers_.size() && read_rows && adapted.span.count == 0 && !has_lora_rows;
    const auto write_mlp_term = [&](RowSpan run) {
      if (is_routed) experts_->write_term(layer, run.of(residual));
      if (layers_[layer].mlp) layers_[layer].mlp->write_term(run.of(residual), run.of(gated), adapted);
    };
    if (skips_rows) {
      std::ranges::for_each(runs_around(*read_rows), write_mlp_term);
    } else {
      write_mlp_term({0, batch.row_count});
    }
    sum_terms(residual, is_routed || mlp.has_value());
  }
}

Rows Decoder::gather(const std::int32_t* row_indices, int count) {
  const Rows gathered = first_rows(activations_.gathered, count);
  placement_.device().gather_rows(activations_.residual, row_indices, gathered);
  return gathered;
}

Rows Decoder::logits(const std::int32_t* row_indices, int count, const SampleRow* samples, const std::uint32_t* masks) {
  const Rows result = first_rows(activations_.logits, count);
  const bool is_cut = placement_.ranks() > 1;
  const Rows own = is_cut ? first_rows(activations_.own_logits, count) : result;
  placement_.device().linear(gather(row_indices, count), *head_, own,
                             {.norm = &final_norm_,
                              .samples = samples,
                              .head_part = {token_edges_[placement_.rank()], shape_.vocabulary, masks}});
  if (is_cut) placement_.communicator().join_columns(own, token_edges_, result);
  return result;
}

Rows Decoder::hidden_states(const std::int32_t* row_indices, int count) {
  const Rows result = first_rows(activations_.hidden_states, count);
  placement_.device().normalize(gather(row_indices, count), final_norm_, result);
  return result;
}

}  // namespace tailrace
