#pragma once

#include <memory>
#include <optional>

#include "device/drafting.h"
#include "layers/drafter/spec.h"
#include "layers/placement.h"

namespace tailrace {

/// What a drafter's layers are given.
struct DraftContext {
  Device& device;
  const Batch& batch;
  KvCache& cache;
  const Rope& rope;
  /// Has what the layers have declared as `Needs::sublayer_bytes`.
  Arena scratch;
};

/// Attention and an MLP, whole on one device. The cache holds keys and values that come from the target's residuals.
class DraftLayer {
 public:
  DraftLayer(const DraftLayerSpec& spec, const PagedLayer& paged, DType compute_type, const LayerSetup& setup);

  const Norm& input_norm() const { return input_norm_; }
  /// `needs.rows` are cached at once, and `pass_rows` run.
  void declare(Needs& needs, int pass_rows) const;

  /// `input` has the activation type, and is what attention's first GEMM takes. A latent layer ignores it, here and
  /// in `run`, and norms the f32 `residual` itself.
  void write_cache(DraftContext context, const Rows& input, const Rows& residual) const;
  /// Attention reads `input` if that has rows, and otherwise the f32 `residual` through the input norm.
  void run(const DraftContext& context, const Rows& input, const Rows& residual) const;

 private:
  struct Filter {
    std::shared_ptr<const Vector> base;
    std::shared_ptr<const Matrix> projection;
    int taps = 0;
    int group_size = 0;
  };

  struct Scratch {
    Rows qkv;
    Rows attended;
    Rows gated;
    // Only filters need these.
    Rows unfiltered;
    Rows filtered;
    Rows coefficients;
  };

  Scratch carve(Arena& arena, int rows) const;
  Rope with_norms(Rope rope) const;
  void attend(const DraftContext& context, const Scratch& scratch, const Rows& input, const Rows& residual) const;
  /// The GEMM that starts a sublayer, and the one that ends it.
  static void project(const DraftContext& context, const Scratch& scratch, const std::optional<Filter>& filter,
                      const Rows& residual, const Norm& norm, const Matrix& matrix, const Rows& output);
  static void add_to(const DraftContext& context, const Scratch& scratch, const std::optional<Filter>& filter,
                     const Rows& input, const Matrix& matrix, const Rows& residual);
  static Convolution side_of(const Filter& filter, const DraftContext& context, const Scratch& scratch, int side);

  DType activation_type_;
  PagedLayer paged_;
  bool has_rope_;
  bool has_gate_;
  Norm input_norm_;
  Norm query_norm_;
  Norm key_norm_;
  Norm mlp_norm_;
  std::shared_ptr<const Matrix> qkv_;
  std::shared_ptr<const Matrix> keys_and_values_;
  std::shared_ptr<const Matrix> output_;
  /// In place of those three.
  std::unique_ptr<LatentAttention> latent_;
  std::shared_ptr<const Matrix> gate_up_;
  std::shared_ptr<const Matrix> down_;
  /// In place of those two.
  std::unique_ptr<Sublayer> experts_;
  std::optional<Filter> attention_filter_;
  std::optional<Filter> mlp_filter_;
};

}  // namespace tailrace
