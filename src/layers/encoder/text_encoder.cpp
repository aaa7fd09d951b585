#include "layers/encoder/text_encoder.h"

#include <algorithm>

namespace tailrace {

TextEncoder::TextEncoder(const EncoderSpec& spec, const LayerSetup& setup)
    : hidden_size_(spec.hidden_size),
      heads_(spec.heads),
      activation_(spec.activation),
      activation_type_(setup.device.activation_type(spec.compute_type)),
      numerics_{.compute_type = spec.compute_type, .numerics = spec.numerics},
      words_(setup.weights.add_matrix(spec.words, spec.compute_type)),
      positions_(setup.weights.add_vector(spec.positions)),
      types_(setup.weights.add_vector(spec.types)),
      embedding_norm_(add_norm(spec.embedding_norm, setup.weights)) {
  if (activation_type_ != DType::f32 && !has_16_bit_text_attention(hidden_size_ / heads_)) {
    throw CheckpointError(concat("This encoder's attention heads have ", hidden_size_ / heads_,
                                 " dimensions, and the CUDA kernels take 32 or 64. Use device='cpu'."));
  }
  const auto add = [&](const MatrixSource& source) { return setup.weights.add_matrix(source, spec.compute_type); };
  for (const EncoderBlockSpec& block : spec.blocks) {
    blocks_.push_back({add(block.qkv), add(block.attention_output), add_norm(block.attention_norm, setup.weights),
                       add(block.up), add(block.down), add_norm(block.mlp_norm, setup.weights)});
  }
}

TextEncoder::Buffers TextEncoder::carve(Arena& scratch, int rows) const {
  const Rows residual = scratch.take_rows(DType::f32, rows, hidden_size_);
  return {
      .residual = residual,
      .rounded = activation_type_ == DType::f32 ? residual : scratch.take_rows(activation_type_, rows, hidden_size_),
      .attended = scratch.take_rows(activation_type_, rows, hidden_size_),
      .wide = scratch.take_rows(activation_type_, rows, std::max(3 * hidden_size_, blocks_.front().up->outputs()))};
}

void TextEncoder::declare(Needs& needs) const {
  needs.attention = numerics_;
  for (const Block& block : blocks_) {
    for (const auto* matrix : {&block.qkv, &block.attention_output, &block.up, &block.down}) {
      needs.matrices.push_back({matrix->get(), needs.rows});
    }
  }
  Arena scratch;
  carve(scratch, needs.rows);
  needs.hold_sublayer(scratch.bytes());
}

Rows TextEncoder::forward(Device& device, const Batch& batch, const PackedTexts& texts, Arena scratch) const {
  EncoderOps& ops = device.encoder_ops();
  const int rows = batch.row_count;
  const auto [residual, rounded, attended, wide] = carve(scratch, rows);
  device.embed(*words_, 0, batch, residual);
  ops.add_places(*positions_, *types_, batch.rows, texts, residual);
  ops.add_and_normalize({}, embedding_norm_, residual, rounded);
  for (const Block& block : blocks_) {
    const Rows qkv = view(wide, rows, 3 * hidden_size_);
    device.linear(rounded, *block.qkv, qkv, {});
    ops.attend(qkv, texts, heads_, attended);
    const Rows term = view(wide, rows, hidden_size_);
    device.linear(attended, *block.attention_output, term, {});
    ops.add_and_normalize(term, block.attention_norm, residual, rounded);

    const Rows inner = view(wide, rows, block.up->outputs());
    device.linear(rounded, *block.up, inner, {.activation = activation_});
    device.linear(inner, *block.down, attended, {});
    ops.add_and_normalize(attended, block.mlp_norm, residual, rounded);
  }
  return residual;
}

}  // namespace tailrace
