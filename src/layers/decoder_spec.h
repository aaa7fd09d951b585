#pragma once

#include <vector>

#include "base/stored_tensor.h"
#include "device/weights.h"
#include "layers/rope.h"

namespace tailrace {

struct DecoderShape {
  int vocabulary = 0;
  int width = 0;
  int mlp_width = 0;
  int query_heads = 0;
  int kv_heads = 0;
  int head_size = 0;
};

struct AttentionSpec {
  StoredTensor norm;
  /// All the query heads, then the key heads, then the value heads.
  MatrixSource qkv;
  MatrixSource output;
};

struct MlpSpec {
  StoredTensor norm;
  /// Gated.
  MatrixSource gate_up;
  MatrixSource down;
};

struct LayerSpec {
  AttentionSpec attention;
  MlpSpec mlp;
};

/// A whole decoder in terms common to all families, checked against its tensors. No weight has been read.
struct DecoderSpec {
  DecoderShape shape;
  /// f16 or bf16.
  DType compute_type = DType::f16;
  float norm_epsilon = 0;
  RopeSettings rope;
  MatrixSource embeddings;
  std::vector<LayerSpec> layers;
  StoredTensor final_norm;
  /// Has no slices when the embeddings serve as the head.
  MatrixSource head;
};

}  // namespace tailrace
