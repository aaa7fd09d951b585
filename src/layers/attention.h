#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "device/residual.h"
#include "layers/norm.h"
#include "layers/sharding.h"
#include "layers/sublayer.h"

namespace tailrace {

/// In Gemma 4's E sizes, the last layers have no keys or values of their own.
enum class KvSharing : std::uint8_t { none, lends, borrows };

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
  /// These two are as in `PagedLayer`.
  float score_scale = 0;
  bool sees_whole_images = false;
  std::optional<StoredTensor> sinks = {};
  bool has_second_rope = false;
  /// As `HeadNorms::values`.
  bool norms_values = false;
  /// See device/wide_attention.h.
  bool is_wide = false;
  /// Only a wide layer's `qkv` may lack them.
  bool has_values = true;
  /// The `qkv` of a layer that borrows has queries alone. Its `key_norm` is the lender's.
  KvSharing sharing = KvSharing::none;
  /// Set if each of the two norms is over all the heads together. Its pointers are null.
  std::optional<JointNorms> joint_norms = {};
  /// It has no period if the queries do not grow. Not with their norms.
  QueryGrowth query_growth = {};

  static void visit_matrices(auto& spec, const auto& visit) {
    if (spec.heads.query_heads == 0) return;
    visit(spec.qkv);
    visit(spec.output);
  }

  std::vector<int> settings() const;
  CacheSpec cache() const { return {heads, window, is_wide ? 2 : 0, sharing == KvSharing::borrows}; }
  /// The columns of a row's keys and values.
  int kv_width() const { return (has_values ? 2 : 1) * heads.kv_heads * heads.head_dim; }
  /// For each input of `output`, the output of `qkv` to which it is proportional.
  std::vector<int> feeding_outputs() const;

  /// All the ranks, unless quantised heads are of a size that cannot be divided everywhere, or wide ones are too few.
  int usable_ranks(int ranks) const;
  /// Whole KV heads with their query heads; or, when ranks outnumber KV heads, one KV head with some of its query
  /// heads.
  AttentionSpec shard(Shard shard) const;
  std::unique_ptr<Sublayer> create(Norm norm, const SublayerSetup& setup) const;
};

}  // namespace tailrace
