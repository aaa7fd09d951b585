#pragma once

#include <memory>
#include <vector>

#include "device/common/arena.h"
#include "layers/encoder/spec.h"
#include "layers/placement.h"

namespace tailrace {

/// A whole encoder on one device. Every token sees all of its text, and nothing is kept between steps.
class TextEncoder {
 public:
  /// Throws CheckpointError for heads that the device cannot run.
  TextEncoder(const EncoderSpec& spec, const LayerSetup& setup);

  /// All its rows are in `Needs::sublayer_bytes`.
  void declare(Needs& needs) const;
  /// Returns the final f32 rows, which lie in `scratch`.
  Rows forward(Device& device, const Batch& batch, const PackedTexts& texts, Arena scratch) const;

 private:
  struct Block {
    std::shared_ptr<const Matrix> qkv;
    std::shared_ptr<const Matrix> attention_output;
    Norm attention_norm;
    std::shared_ptr<const Matrix> up;
    std::shared_ptr<const Matrix> down;
    Norm mlp_norm;
  };

  struct Buffers {
    Rows residual;
    /// The residual in the activation type.
    Rows rounded;
    Rows attended;
    /// Holds queries, keys and values; then attention's term; then the MLP's inner rows.
    Rows wide;
  };

  Buffers carve(Arena& scratch, int rows) const;

  int hidden_size_;
  int heads_;
  Activation activation_;
  DType activation_type_;
  AttentionShape numerics_;
  std::shared_ptr<const Matrix> words_;
  std::shared_ptr<const Vector> positions_;
  std::shared_ptr<const Vector> types_;
  Norm embedding_norm_;
  std::vector<Block> blocks_;
};

}  // namespace tailrace
