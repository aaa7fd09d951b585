#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "layers/norm.h"
#include "layers/sharding.h"
#include "layers/sublayer.h"

namespace tailrace {

/// Causal self-attention over the KV cache.
struct AttentionSpec {
  HeadShape heads;
  /// All the query heads, then the key heads, then the value heads.
  MatrixSource qkv;
  MatrixSource output;
  /// As in `PagedLayer`.
  int window = 0;
  bool has_rope = true;
  /// Both or neither; see `HeadNorms`.
  std::optional<NormSpec> query_norm = {};
  std::optional<NormSpec> key_norm = {};
  /// `qkv` ends in a head for each query head, whose sigmoid multiplies that head's result.
  bool has_gate = false;

  static void visit_matrices(auto& spec, const auto& visit) {
    if (spec.heads.query_heads == 0) return;
    visit(spec.qkv);
    visit(spec.output);
  }

  std::vector<int> settings() const { return {heads.query_heads, heads.kv_heads, window, has_rope ? 1 : 0}; }
  CacheSpec cache() const { return {heads, window}; }
  /// For each input of `output`, the output of `qkv` to which it is proportional.
  std::vector<int> feeding_outputs() const;

  /// All the ranks, unless quantised heads are of a size that cannot be divided everywhere.
  int usable_ranks(int ranks) const;
  /// Whole KV heads with their query heads; or, when ranks outnumber KV heads, one KV head with some of its query
  /// heads.
  AttentionSpec shard(Shard shard) const;
  std::unique_ptr<Sublayer> create(Norm norm, const SublayerSetup& setup) const;
};

}  // namespace tailrace
