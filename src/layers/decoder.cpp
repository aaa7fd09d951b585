#include "layers/decoder.h"

#include "base/arithmetic.h"
#include "base/error.h"

namespace tailrace {
namespace {

/// Each activation starts where an allocation of its own would on a card.
std::size_t padded_bytes(const Rows& rows) { return round_up(rows.bytes(), 256); }

Rows first_rows(const Rows& buffer, int count) {
  if (count > buffer.count) {
    throw InvalidArgumentError(concat("The decoder was given ", count, " rows but has room for ", buffer.count, "."));
  }
  return buffer.slice(0, count);
}

}  // namespace

Decoder::Decoder(const DecoderSpec& spec, Device& device, WeightLoader& loader, Communicator& communicator)
    : placement_(device, communicator),
      shape_(spec.shape),
      attention_shape_{static_cast<int>(spec.layers.size()), shape_.query_heads, shape_.kv_heads, shape_.head_size,
                       spec.compute_type},
      frequencies_(spec.rope.frequencies()),
      rope_{spec.rope.pairing, spec.rope.dimensions},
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
  return {
      .residual = {nullptr, DType::f32, limits.rows, shape_.width},
      .qkv = {nullptr, type, limits.rows, attention_shape_.qkv_width()},
      .attended = {nullptr, type, limits.rows, attention_shape_.output_width()},
      .gated = {nullptr, type, limits.rows, shape_.mlp_width},
      .gathered = {nullptr, DType::f32, limits.logit_rows, shape_.width},
      .hidden_states = {nullptr, DType::f32, limits.logit_rows, shape_.width},
      .logits = {nullptr, DType::f32, limits.logit_rows, shape_.vocabulary},
      .frequencies = {nullptr, DType::f32, 1, static_cast<int>(frequencies_.size())},
  };
}

std::size_t Decoder::activation_bytes(const DecoderLimits& limits) const {
  Activations activations = unplaced_activations(limits);
  std::size_t bytes = 0;
  for (const Rows* rows : activations.all()) bytes += padded_bytes(*rows);
  return bytes;
}

void Decoder::allocate(const DecoderLimits& limits) {
  Device& device = placement_.device();
  memory_ = device.allocate(activation_bytes(limits));
  activations_ = unplaced_activations(limits);
  std::byte* next = memory_.get();
  for (Rows* rows : activations_.all()) {
    rows->data = next;
    next += padded_bytes(*rows);
  }
  device.upload(activations_.frequencies.data, frequencies_.data(), activations_.frequencies.bytes());
  rope_.frequencies = static_cast<const float*>(activations_.frequencies.data);
}

void Decoder::forward(const Batch& batch, KvCache& cache) {
  const Rows residual = first_rows(activations_.residual, batch.row_count);
  const Rows gated = first_rows(activations_.gated, batch.row_count);
  const AttentionStep step{batch, cache, rope_, first_rows(activations_.qkv, batch.row_count),
                           first_rows(activations_.attended, batch.row_count)};

  placement_.device().embed(*embeddings_, batch, residual);
  placement_.device().plan_attention(batch, cache, rope_);
  for (const Layer& layer : layers_) {
    layer.attention.add_to(residual, step);
    layer.mlp.add_to(residual, gated);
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
