#include "layers/decoder.h"

#include <algorithm>

#include "layers/activations.h"

namespace tailrace {
namespace {

/// Fewer rows than this cost less to take through the adapters than to multiply apart, which reads the weights again.
constexpr int kRowsWorthSplitting = 256;

int largest_adapter_rank(const DecoderSpec& spec) {
  int rank = 0;
  for (const auto& [attention, mlp] : spec.layers) {
    rank = std::max({rank, attention.qkv_adapter.rank(), attention.output_adapter.rank(), mlp.gate_adapter.rank(),
                     mlp.up_adapter.rank(), mlp.down_adapter.rank()});
  }
  return rank;
}

}  // namespace

Decoder::Decoder(const DecoderSpec& spec, Device& device, WeightLoader& loader, Communicator& communicator)
    : placement_(device, communicator),
      shape_(spec.shape),
      attention_shape_{static_cast<int>(spec.layers.size()), shape_.query_heads, shape_.kv_heads, shape_.head_size,
                       spec.compute_type},
      frequencies_(spec.rope.frequencies()),
      rope_{spec.rope.pairing, spec.rope.dimensions},
      adapter_rank_(largest_adapter_rank(spec)),
      embeddings_(loader.add_matrix(spec.embeddings, spec.compute_type)) {
  layers_.reserve(spec.layers.size());
  for (int layer = 0; layer < attention_shape_.layers; ++layer) {
    layers_.push_back({Attention(spec, layer, placement_, loader), Mlp(spec, layer, placement_, loader)});
  }
  final_norm_ = {loader.add_vector(spec.final_norm), spec.norm_epsilon};
  head_ = spec.head.slices.empty() ? embeddings_ : loader.add_matrix(spec.head, spec.compute_type);
}

std::vector<MatrixUse> Decoder::matrix_uses(const DecoderLimits& limits) const {
  std::vector<MatrixUse> uses;
  for (const Layer& layer : layers_) {
    layer.attention.list_matrices(limits.rows, uses);
    layer.mlp.list_matrices(limits.rows, uses);
  }
  uses.push_back({head_.get(), limits.logit_rows});
  return uses;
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
      .frequencies = {nullptr, DType::f32, 1, static_cast<int>(frequencies_.size())},
      .reduced = {nullptr, type, adapted_rows, adapter_rank_},
      .addend = {nullptr, type, adapted_rows, std::max(attention_shape_.qkv_width(), shape_.mlp_width)},
      .up_addend = {nullptr, type, adapted_rows, shape_.mlp_width},
  };
}

std::size_t Decoder::activation_bytes(const DecoderLimits& limits) const {
  return bytes_together(unplaced_activations(limits).all());
}

void Decoder::allocate(const DecoderLimits& limits) {
  Device& device = placement_.device();
  activations_ = unplaced_activations(limits);
  memory_ = allocate_together(device, activations_.all());
  device.upload(activations_.frequencies.data, frequencies_.data(), activations_.frequencies.bytes());
  rope_.frequencies = static_cast<const float*>(activations_.frequencies.data);
}

AdapterStep Decoder::adapter_step(const Batch& batch, RowSpan image_rows) const {
  if (adapter_rank_ == 0 || image_rows.count == 0) return {};
  const int first = image_rows.first < kRowsWorthSplitting ? 0 : image_rows.first;
  const int end = batch.row_count - image_rows.end() < kRowsWorthSplitting ? batch.row_count : image_rows.end();
  return {{first, end - first}, batch.rows + first, activations_.reduced, activations_.addend, activations_.up_addend};
}

void Decoder::forward(const Batch& batch, KvCache& cache, RowSpan image_rows) {
  const AdapterStep adapted = adapter_step(batch, image_rows);
  const Rows residual = first_rows(activations_.residual, batch.row_count);
  const Rows gated = first_rows(activations_.gated, batch.row_count);
  const AttentionStep step{batch, cache, rope_, first_rows(activations_.qkv, batch.row_count),
                           first_rows(activations_.attended, batch.row_count)};

  placement_.device().embed(*embeddings_, 0, batch, residual);
  placement_.device().plan_attention(batch, cache, rope_);
  for (const Layer& layer : layers_) {
    layer.attention.add_to(residual, step, adapted);
    layer.mlp.add_to(residual, gated, adapted);
  }
}

Rows Decoder::gather(const std::int32_t* row_indices, int count) {
  const Rows gathered = first_rows(activations_.gathered, count);
  placement_.device().gather_rows(activations_.residual, row_indices, gathered);
  return gathered;
}

Rows Decoder::logits(const std::int32_t* row_indices, int count) {
  const Rows result = first_rows(activations_.logits, count);
  placement_.device().linear(gather(row_indices, count), *head_, result, {.norm = &final_norm_});
  return result;
}

Rows Decoder::hidden_states(const std::int32_t* row_indices, int count) {
  const Rows result = first_rows(activations_.hidden_states, count);
  placement_.device().normalize(gather(row_indices, count), final_norm_, result);
  return result;
}

}  // namespace tailrace
