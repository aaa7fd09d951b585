#pragma once

#include <memory>
#include <vector>

#include "layers/sharding.h"
#include "layers/sublayer.h"

namespace tailrace {

/// The gated MLP: down(gating(gate, up)).
struct MlpSpec {
  /// Gated, but for an expert's whose outputs alternate: see `ExpertSet`.
  MatrixSource gate_up;
  MatrixSource down;

  bool empty() const { return down.slices.empty(); }

  static void visit_matrices(auto& spec, const auto& visit) {
    if (spec.empty()) return;
    visit(spec.gate_up);
    visit(spec.down);
  }

  std::vector<int> settings() const { return {down.inputs(), static_cast<int>(gate_up.gating)}; }
  /// For each input of `down`, the output of `gate_up` to which it is proportional.
  std::vector<int> feeding_outputs() const;

  /// By runs of `unit` of the intermediate size.
  MlpSpec shard_by(int unit, Shard shard) const;
  MlpSpec shard(Shard shard) const;
  std::unique_ptr<Sublayer> create(Norm norm, const SublayerSetup& setup) const;
};

}  // namespace tailrace
