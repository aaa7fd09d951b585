// Gemma 4's per-layer embeddings. Each token has a short input for every layer, made once a step from a second table
// and from its embedding, which a sublayer gates into the residual.
#pragma once

#include <memory>
#include <vector>

#include "layers/norm.h"
#include "layers/placement.h"
#include "layers/sharding.h"
#include "layers/sublayer.h"

namespace tailrace {

/// projection(gelu_tanh(gate(residual)) * input). It reads the residual through no norm, and rank 0 holds all of it.
struct LayerInputSpec {
  MatrixSource gate;
  MatrixSource projection;
  int layer = 0;

  static void visit_matrices(auto& spec, const auto& visit) {
    if (spec.gate.slices.empty()) return;
    visit(spec.gate);
    visit(spec.projection);
  }

  std::vector<int> settings() const { return {layer}; }
  LayerInputSpec shard(Shard shard) const { return shard.rank == 0 ? *this : LayerInputSpec{}; }
  std::unique_ptr<Sublayer> create(const Norm& norm, const SublayerSetup& setup) const;
};

/// A token's inputs, side by side, are (table[token] * sqrt(width) + norm(projection(embedding))) / sqrt(2).
struct LayerInputsSpec {
  /// An output for each token.
  MatrixSource table;
  MatrixSource projection;
  /// Over each layer's part.
  NormSpec norm;
  /// Stands in the table for rows that are given as embeddings.
  int pad_token = 0;
};

class LayerInputs {
 public:
  LayerInputs(const LayerInputsSpec& spec, DType compute_type, const LayerSetup& setup);

  /// Of all the layers' inputs.
  int width() const { return table_->inputs(); }
  void declare(Needs& needs) const;
  /// Fills the f32 `inputs`, on rank 0 at least.
  void compute(StepContext step, const Rows& embeddings, const Rows& inputs) const;

 private:
  struct Buffers {
    BatchRow* rows;
    Rows embeddings;
    Rows projected;
  };

  Buffers carve(Arena& scratch, int rows) const;

  DType activation_type_;
  Share tokens_;
  int pad_token_;
  int layer_width_;
  std::shared_ptr<const Matrix> table_;
  /// Null on ranks but the first.
  std::shared_ptr<const Matrix> projection_;
  Norm norm_;
};

}  // namespace tailrace
