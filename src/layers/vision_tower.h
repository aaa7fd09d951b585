#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <vector>

#include "device/device.h"
#include "layers/placement.h"
#include "layers/vision_spec.h"

namespace tailrace {

Norm add_norm(const NormSpec& spec, WeightLoader& loader);

/// One pre-norm block of a vision transformer: unmasked attention, then an MLP.
class VisionBlock {
 public:
  struct Scratch {
    Rows qkv;
    Rows attended;
    Rows hidden;
  };

  VisionBlock(const VisionSpec& vision, const VisionBlockSpec& spec, const Placement& placement, WeightLoader& loader);

  /// `residual` holds `tokens` rows for each tile.
  void add_to(const Rows& residual, int tokens, const Scratch& scratch) const;
  // What comes before attention and after it, which treat each row alone.
  void write_qkv(const Rows& residual, const Rows& qkv) const;
  void finish(const Rows& attended, const Rows& hidden, const Rows& residual) const;
  void list_matrices(int rows, std::vector<MatrixUse>& uses) const;

 private:
  Placement placement_;
  int heads_;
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

/// One rank's part of a vision transformer. It is set up as a `Decoder` is, for batches of up to `tiles` tiles.
///
/// Ranks hold whole blocks and form a ring: rank 0 embeds a few tiles at a time, each rank applies its blocks and
/// passes the rows on, and they end on rank 0 again. That moves far fewer bytes than a sum after every block would.
class VisionTower {
 public:
  VisionTower(const VisionSpec& spec, const Placement& placement, WeightLoader& loader);

  /// A tile's rows: the class token, if any, then its patches.
  int tokens() const { return tokens_; }
  /// The most that one `Communicator::pass_on` carries.
  std::size_t passed_values(int tiles) const;

  void list_matrices(int tiles, std::vector<MatrixUse>& uses) const;
  std::size_t activation_bytes(int tiles) const;
  void allocate(int tiles);

  /// The last block's f32 rows, which the next call overwrites. `tiles` is device memory.
  /// Every rank calls it with the same count, but only rank 0 reads `tiles` and gets the result.
  Rows forward(const ImageTile* tiles, int count);

 private:
  struct Activations {
    Rows residual;
    VisionBlock::Scratch scratch;

    std::array<Rows*, 4> all() { return {&residual, &scratch.qkv, &scratch.attended, &scratch.hidden}; }
  };

  int tiles_at_once(int tiles) const;
  void run_blocks(const ImageTile* tiles, const Rows& residual) const;
  Activations unplaced_activations(int tiles) const;

  Placement placement_;
  VisionShape shape_;
  DType activation_type_;
  int tokens_;
  // Rank 0 alone has these two.
  PatchEmbedding embedding_;
  Norm first_norm_;
  std::vector<VisionBlock> blocks_;

  Buffer memory_;
  Activations activations_;
};

}  // namespace tailrace
