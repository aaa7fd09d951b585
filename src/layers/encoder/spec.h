#pragma once

#include <optional>
#include <vector>

#include "device/encoder.h"
#include "layers/norm.h"

namespace tailrace {

/// A norm follows each sum with the residual.
struct EncoderBlockSpec {
  /// All the query heads, then the key heads, then the value heads.
  MatrixSource qkv;
  MatrixSource attention_output;
  NormSpec attention_norm;
  MatrixSource up;
  MatrixSource down;
  NormSpec mlp_norm;
};

/// An encoder of BERT's kind, checked against its tensors.
struct EncoderSpec {
  int hidden_size = 0;
  int heads = 0;
  /// f16 or bf16.
  DType compute_type = DType::f16;
  Numerics numerics = {};
  Activation activation = Activation::gelu;
  MatrixSource words = {};
  /// Each is [entries, hidden_size].
  StoredTensor positions = {};
  StoredTensor types = {};
  /// RoBERTa's: this token has the position of its own number, and the others count on from there. -1 in BERT.
  int padding_token = -1;
  NormSpec embedding_norm = {};
  std::vector<EncoderBlockSpec> blocks = {};
};

struct HeadLayerSpec {
  /// [outputs, inputs].
  StoredTensor weight;
  std::optional<StoredTensor> bias = {};
  HeadActivation activation = HeadActivation::none;
  bool adds_input = false;

  int outputs() const { return static_cast<int>(weight.shape.front()); }
};

/// What makes one vector of a text's final rows.
struct PoolingHeadSpec {
  int hidden_size = 0;
  /// Their results lie side by side.
  std::vector<Pooling> poolings = {};
  std::vector<HeadLayerSpec> layers = {};

  int pooled_width() const { return hidden_size * static_cast<int>(poolings.size()); }
  int width() const { return layers.empty() ? pooled_width() : layers.back().outputs(); }
};

}  // namespace tailrace
