#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "device/experts.h"
#include "layers/mlp.h"
#include "layers/norm.h"

namespace tailrace {

/// A mixture of experts, each a gated MLP.
struct ExpertsSpec {
  Routing routing;
  /// An output for each expert, then one for any shared expert's gate.
  MatrixSource router;
  /// An expert that every row takes. It may be empty.
  MlpSpec shared;
  /// The experts from `first` on. Each list's matrices agree in shape and format.
  int first = 0;
  std::vector<MatrixSource> gate_ups;
  std::vector<MatrixSource> downs;
  /// As in `ExpertSet`.
  std::optional<StoredTensor> choice_biases = {};
  std::optional<StoredTensor> expert_scales = {};
  /// If set, the router reads the residual through this norm, and not through the experts'.
  std::optional<NormSpec> router_norm = {};
  /// If not -1, the layers with this number have the same `gate_ups` and `downs`, which are loaded once.
  int bank = -1;
  /// Whether `shard` deals out whole experts even where it could divide each.
  bool stay_whole = false;

  static void visit_matrices(auto& spec, const auto& visit) {
    MlpSpec::visit_matrices(spec.shared, visit);
    visit(spec.router);
    for (auto& matrix : spec.gate_ups) visit(matrix);
    for (auto& matrix : spec.downs) visit(matrix);
  }

  std::vector<int> settings() const;

  /// Every rank routes for itself.
  ExpertsSpec shard(Shard shard) const;
  std::unique_ptr<Sublayer> create(Norm norm, const SublayerSetup& setup) const;
};

}  // namespace tailrace
