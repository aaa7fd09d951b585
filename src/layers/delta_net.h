#pragma once

#include <memory>
#include <vector>

#include "layers/norm.h"
#include "layers/sharding.h"
#include "layers/sublayer.h"

namespace tailrace {

/// The gated delta net. device/delta_net.h has its arithmetic. All of a decoder's have the same heads.
struct DeltaNetSpec {
  DeltaNetShape heads;
  /// All the queries, then the keys, the values and z.
  MatrixSource qkvz;
  /// b and a, in the order that `gates_by_key_head` gives: see `DeltaNetLayer`. It may have a format of its own.
  MatrixSource gates;
  bool gates_by_key_head = false;
  MatrixSource output;
  /// Float, with kFilterTaps for each channel of the queries, keys and values.
  StoredTensor filter;
  /// Float, with one for each value head.
  StoredTensor a_log;
  StoredTensor dt_bias;
  /// [value_dim].
  NormSpec norm;
  /// Of a shard.
  int first_key_head = 0;

  static void visit_matrices(auto& spec, const auto& visit) {
    if (spec.heads.key_heads == 0) return;
    visit(spec.qkvz);
    visit(spec.gates);
    visit(spec.output);
  }

  std::vector<int> settings() const { return {heads.key_heads, heads.group, heads.key_dim, heads.value_dim}; }

  /// Whole key heads, with their value heads.
  DeltaNetSpec shard(Shard shard) const;
  std::unique_ptr<Sublayer> create(Norm input_norm, const SublayerSetup& setup) const;
};

}  // namespace tailrace
