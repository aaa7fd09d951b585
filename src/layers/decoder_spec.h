#pragma once

#include <memory>
#include <optional>
#include <variant>
#include <vector>

#include "layers/attention.h"
#include "layers/delta_net.h"
#include "layers/experts.h"
#include "layers/latent_attention.h"
#include "layers/layer_inputs.h"
#include "layers/lora.h"
#include "layers/mlp.h"
#include "layers/rope.h"
#include "layers/route_shape.h"

namespace tailrace {

/// See layers/sublayer.h.
using SublayerBody =
    std::variant<AttentionSpec, LatentAttentionSpec, DeltaNetSpec, MlpSpec, ExpertsSpec, LayerInputSpec>;

/// How Gemma's families add a sublayer's result to the residual.
struct OutputNorm {
  NormSpec norm;
  /// Then multiplies the whole residual.
  float factor = 1;
  /// Set if the sublayer runs beside the one before, on the same residual. This norms the sum of their normed results.
  std::optional<NormSpec> joint = {};
};

struct SublayerSpec {
  NormSpec input_norm;
  SublayerBody body;
  /// All of a decoder's have one, or none has.
  std::optional<OutputNorm> output_norm = {};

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
  /// For the layers that ask for it.
  std::optional<RopeSettings> second_rope;
  /// Multiplies tokens' embeddings. Only beside output norms.
  float embedding_scale = 1;
  std::optional<LayerInputsSpec> layer_inputs;
  /// If not 0, logits become cap * tanh(logit / cap).
  float logit_cap = 0;

  bool norms_outputs() const { return layers.front().front().output_norm.has_value(); }
  /// Whether some layer does.
  bool sees_whole_images() const;
  bool has_joint_norms() const;
  /// With no layers if none has experts.
  RouteShape route_shape() const;
  /// How many of so many ranks have a part of the sublayers with a cache.
  int ranks_with_cache(int ranks) const;

  /// Those of all the layers, in order.
  std::vector<const SublayerSpec*> sublayers() const;
  /// One rank's part of each of those.
  std::vector<SublayerSpec> sharded_sublayers(Shard shard) const;
};

}  // namespace tailrace
