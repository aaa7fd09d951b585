#pragma once

#include <memory>

#include "layers/placement.h"
#include "layers/vision/spec.h"

namespace tailrace {

/// One pre-norm block of a vision transformer, but for attention itself. All of this treats each row alone.
class VisionBlock {
 public:
  VisionBlock(const VisionSpec& vision, const VisionBlockSpec& spec, const LayerSetup& setup);

  bool windowed() const { return windowed_; }
  /// Of the rows inside its MLP, with any padding.
  int inner_width() const { return up_->outputs(); }
  void declare(Needs& needs, int rows) const;

  void write_qkv(Device& device, const Rows& residual, const Rows& qkv) const;
  /// Adds attention's term and then the MLP's. `scratch` has room for the latter's rows.
  void finish(Device& device, const Rows& attended, const Rows& scratch, const Rows& residual) const;

 private:
  bool windowed_;
  Activation activation_;
  Norm attention_norm_;
  std::shared_ptr<const Matrix> qkv_;
  Norm query_norm_;
  Norm key_norm_;
  std::shared_ptr<const Matrix> attention_output_;
  std::shared_ptr<const Vector> attention_scale_;
  Norm mlp_norm_;
  std::shared_ptr<const Matrix> up_;
  std::shared_ptr<const Matrix> down_;
  std::shared_ptr<const Vector> mlp_scale_;
};

}  // namespace tailrace
