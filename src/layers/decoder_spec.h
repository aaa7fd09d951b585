#pragma once

#include <memory>
#include <optional>
#include <variant>
#include <vector>

#include "layers/attention.h"
#include "layers/delta_net.h"
#include "layers/experts.h"
#include "layers/lora.h"
#include "layers/mlp.h"
#include "layers/rope.h"

namespace tailrace {

/// See layers/sublayer.h.
using SublayerBody = std::variant<AttentionSpec, DeltaNetSpec, MlpSpec, ExpertsSpec>;

struct SublayerSpec {
  NormSpec input_norm;
  SublayerBody body;

  void visit_matrices(const auto& visit) {
    std::visit([&](auto& kind) { kind.visit_matrices(kind, visit); }, body);
  }
  void visit_matrices(const auto& visit) const {
    std::visit([&](const auto& kind) { kind.visit_matrices(kind, visit); }, body);
  }

  /// As `visit_matrices` has them.
  std::vector<const MatrixSource*> matrices() const;
  std::vector<int> settings() const;
  std::optional<CacheSpec> cache() const;
  /// On a rank that has none of its matrices, its term is zero.
  std::unique_ptr<Sublayer> create(const SublayerSetup& setup) const;
};

using LayerSpec = std::vector<SublayerSpec>;

struct DecoderShape {
  int vocabulary = 0;
  int hidden_size = 0;
};

/// A whole decoder in terms common to all families, checked against its tensors. No weight has been read.
struct DecoderSpec {
  DecoderShape shape;
  /// f16 or bf16.
  DType compute_type = DType::f16;
  RopeSettings rope;
  Numerics numerics;
  MatrixSource embeddings;
  std::vector<LayerSpec> layers;
  NormSpec final_norm;
  /// Has no slices when the embeddings serve as the head.
  MatrixSource head;
  LoraSpec lora;

  /// Those of all the layers, in order.
  std::vector<const SublayerSpec*> sublayers() const;
  /// One rank's part of each of those.
  std::vector<SublayerSpec> sharded_sublayers(Shard shard) const;
};

}  // namespace tailrace
