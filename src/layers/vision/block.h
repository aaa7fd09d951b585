#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "device/common/arena.h"
#include "device/grid.h"
#include "layers/placement.h"
#include "layers/vision/spec.h"

namespace tailrace {

/// One pre-norm block of a vision transformer, but for attention itself. All of this treats each row alone.
class VisionBlock {
 public:
  VisionBlock(const VisionSpec& vision, const VisionBlockSpec& spec, const LayerSetup& setup);

  bool windowed() const { return windowed_; }
  void declare(Needs& needs, int rows) const;
  /// What the two below need for so many rows.
  std::size_t scratch_bytes(int rows) const;

  void write_qkv(Device& device, const Rows& residual, Arena scratch, const Rows& qkv) const;
  /// Adds attention's term and then the MLP's. It may overwrite `attended`.
  void finish(Device& device, const Rows& attended, Arena scratch, const Rows& residual) const;

 private:
  /// Its bounds are null unless it is clipped.
  struct Projection {
    std::shared_ptr<const Matrix> matrix;
    Bounds input = {};
    Bounds output = {};
  };

  /// All but the first may have no rows.
  struct Buffers {
    Rows inner;
    /// The gate's result, or that of one part of `qkv_`.
    Rows part;
    /// A clipped projection's input.
    Rows normed;
    /// f32, ahead of an output's norm.
    Rows term;
  };

  Buffers carve(Arena& scratch, int rows) const;
  /// Leaves the output unclamped.
  static void project(Device& device, const Rows& residual, const Norm& norm, const Projection& projection,
                      const Buffers& buffers, const Rows& output);
  static void add_term(Device& device, const Rows& input, const Projection& projection, const Vector* scale,
                       const Norm& norm, const Rows& term, const Rows& residual);

  bool windowed_;
  VisionShape shape_;
  DType activation_type_;
  Activation activation_;
  Norm attention_norm_;
  /// One, or three if they are clipped.
  std::vector<Projection> qkv_;
  /// Null, or factors that make up for the heads' padding in a tower without RoPE.
  std::shared_ptr<const Vector> qkv_scale_;
  Norm query_norm_;
  Norm key_norm_;
  bool norms_each_head_;
  Projection attention_output_;
  std::shared_ptr<const Vector> attention_scale_;
  Norm attention_output_norm_;
  Norm mlp_norm_;
  Projection gate_;
  Projection up_;
  Projection down_;
  std::shared_ptr<const Vector> mlp_scale_;
  Norm mlp_output_norm_;
};

}  // namespace tailrace
