#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "device/wide_attention.h"
#include "layers/linear.h"
#include "layers/norm.h"
#include "layers/sharding.h"

namespace tailrace {

/// Causal self-attention whose keys and values all come from one latent for each token, which is what is cached.
struct LatentAttentionSpec {
  int heads = 0;
  /// A query head has so many plain dimensions, and then so many that rotate.
  int plain_dim = 0;
  int rope_dim = 0;
  int value_dim = 0;
  float score_scale = 0;
  /// Both or neither. Without them `queries` reads the residual.
  MatrixSource query_down;
  std::optional<NormSpec> query_norm;
  MatrixSource queries;
  /// The latent, and then the rotated part of all heads' keys.
  MatrixSource latent;
  NormSpec latent_norm;
  /// From the normed latent to each head's plain part of a key, and then its value. It takes no adapter.
  MatrixSource expansion;
  MatrixSource output;

  static void visit_matrices(auto& spec, const auto& visit) {
    if (spec.heads == 0) return;
    if (spec.query_norm) visit(spec.query_down);
    visit(spec.queries);
    visit(spec.latent);
    visit(spec.expansion);
    visit(spec.output);
  }

  std::vector<int> settings() const { return {heads, plain_dim, rope_dim, value_dim}; }
  CacheSpec cache() const { return {.heads = {heads, heads > 0 ? 1 : 0, latent.stacked_outputs()}, .wide_units = 1}; }

  static int usable_ranks(int ranks) { return ranks; }
  /// Whole heads. Each rank that has any computes and caches the whole latent.
  LatentAttentionSpec shard(Shard shard) const;
  std::unique_ptr<Sublayer> create(Norm norm, const SublayerSetup& setup) const;
};

class LatentAttention final : public Sublayer {
 public:
  LatentAttention(const LatentAttentionSpec& spec, Norm norm, const SublayerSetup& setup);

  void declare(Needs& needs) const override;
  Rows run(StepContext step, const Rows& residual) const override;

  // For a drafter, which caches many more rows than it runs.
  void declare_write(Needs& needs) const;
  void write_cache(StepContext step, const Rows& residual) const;

 private:
  struct Scratch {
    /// What `first_` gives.
    Rows first;
    Rows latents;
    Rows low_rank;
    Rows queries;
    Rows absorbed;
    Rows attended;
  };

  Scratch carve(Arena& scratch, int rows, bool attends) const;

  DType activation_type_;
  int query_rank_;
  Norm norm_;
  Norm query_norm_;
  /// The queries' first matrix. The latent's follows it in the same GEMM, unless their formats differ.
  Linear first_;
  std::optional<Linear> latent_;
  std::optional<Linear> queries_;
  Linear output_;
  LatentLayer layer_;
};

}  // namespace tailrace
