#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "device/common/arena.h"
#include "device/grid.h"
#include "layers/placement.h"
#include "layers/vision/spec.h"

namespace tailrace {

/// Merges a tower's patches into features and maps them to the decoder's hidden size, `tiles` tiles at a time.
/// It treats each feature alone, so a tile's rows serve wherever that tile appears.
class Projector {
 public:
  /// The tower gives `tokens` rows a tile, the patches last.
  Projector(const VisionSpec& spec, const ProjectorSpec& projector, int tokens, const LayerSetup& setup);

  void declare(Needs& needs, int tiles) const;

  struct Buffers {
    int tiles = 0;
    Rows indices;
    Rows unnormed;
    Rows pooled;
    Rows features;
    Rows merged;
    Rows hidden;
  };
  Buffers carve(Arena& arena, int tiles) const;
  /// Comes before the two below. The device must outlive their work.
  void attach(Device& device, const Buffers& buffers);

  /// Fills the f32 `outputs` in turn, each of which takes the rows of some whole tiles. If it pools, it may overwrite
  /// `tower_rows`.
  void project(const Rows& tower_rows, std::span<const Rows> outputs) const;
  /// Writes the `kSeparatorRows` f32 rows of a stitched layout.
  void project_separators(const Rows& output) const;

 private:
  int most_features(int tiles) const;
  Rows merge_patches(const Rows& tower_rows) const;
  Rows pool_patches(const Rows& tower_rows) const;
  /// The input of the last GEMM.
  Rows activate(Rows features) const;

  DType activation_type_;
  int tokens_;
  int patch_width_;
  int feature_width_;
  int tile_rows_;
  /// One tile's rows of the tower, in the order in which features take them.
  std::vector<std::int32_t> patch_order_;
  /// Whether that is all of them, as they lie.
  bool keeps_order_;
  Norm norm_;
  int norm_width_;
  PatchPooling pooling_;
  /// It has a weight if the patches are pooled.
  Norm pooled_norm_;
  std::shared_ptr<const Matrix> merging_;
  std::shared_ptr<const Matrix> hidden_;
  std::shared_ptr<const Matrix> output_;
  std::vector<std::shared_ptr<const Vector>> separators_;

  Device* device_ = nullptr;
  Buffers buffers_;
  /// What `Buffers::indices` holds: the separators' rows, then `patch_order_` for each tile.
  std::vector<std::int32_t> indices_;
};

}  // namespace tailrace
