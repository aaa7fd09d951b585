#pragma once

#include <algorithm>
#include <memory>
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

/// LoRA for image rows: a linear layer's result gains scale * expand * reduce * input. Without slices there is none.
struct AdapterSpec {
  MatrixSource reduce;
  MatrixSource expand;
  float scale = 1;

  int rank() const { return reduce.stacked_outputs(); }
};

struct ExpertsSpec;
struct LoraSpec;

struct AttentionSpec {
  StoredTensor norm;
  /// All the query heads, then the key heads, then the value heads.
  MatrixSource qkv;
  MatrixSource output;
  AdapterSpec qkv_adapter;
  AdapterSpec output_adapter;
  /// [head_size] each; see `HeadNorms`. Without a source there are none.
  StoredTensor query_norm = {};
  StoredTensor key_norm = {};
};

struct MlpSpec {
  StoredTensor norm;
  /// Gated.
  MatrixSource gate_up;
  MatrixSource down;
  AdapterSpec gate_adapter;
  AdapterSpec up_adapter;
  AdapterSpec down_adapter;
  /// If set, the layer routes each row among these, and `gate_up` and `down` are unused.
  std::shared_ptr<const ExpertsSpec> experts = nullptr;
};

/// Every linear of every layer has an adapter, or none has.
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
  /// As in `AttentionShape`.
  int window = 0;
  Numerics numerics;
  MatrixSource embeddings;
  std::vector<LayerSpec> layers;
  StoredTensor final_norm;
  /// Has no slices when the embeddings serve as the head.
  MatrixSource head;
  /// The caller's adapters, or null.
  std::shared_ptr<const LoraSpec> lora;

  /// 0 without adapters.
  int largest_adapter_rank() const {
    int rank = 0;
    for (const auto& [attention, mlp] : layers) {
      rank = std::max({rank, attention.qkv_adapter.rank(), attention.output_adapter.rank(), mlp.gate_adapter.rank(),
                       mlp.up_adapter.rank(), mlp.down_adapter.rank()});
    }
    return rank;
  }
};

}  // namespace tailrace
