#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "device/device.h"
#include "layers/placement.h"
#include "layers/vision_spec.h"

namespace tailrace {

/// Merges a tower's patches into features and maps them to the decoder's width. It is set up as the tower is.
/// It treats each feature alone, so a tile's rows serve wherever that tile appears.
class Projector {
 public:
  /// The tower gives `tokens` rows a tile, the patches last.
  Projector(const VisionSpec& spec, int tokens, const Placement& placement, WeightLoader& loader);

  void list_matrices(int tiles, std::vector<MatrixUse>& uses) const;
  std::size_t activation_bytes(int tiles) const;
  void allocate(int tiles);

  /// Writes each tile's f32 rows to its entry of `outputs`.
  void project(const Rows& tower_rows, std::span<const Rows> outputs);
  /// Writes the `kSeparatorRows` f32 rows of a stitched layout.
  void project_separators(const Rows& output);

 private:
  struct Activations {
    Rows indices;
    Rows unnormed;
    Rows features;
    Rows hidden;

    std::array<Rows*, 4> all() { return {&indices, &unnormed, &features, &hidden}; }
  };

  int most_features(int tiles) const;
  Activations unplaced_activations(int tiles) const;
  void finish(const Rows& features, std::span<const Rows> outputs);

  Placement placement_;
  DType activation_type_;
  int tokens_;
  int patch_width_;
  int feature_width_;
  int tile_rows_;
  /// One tile's rows of the tower, in the order in which features take them.
  std::vector<std::int32_t> patch_order_;
  Norm norm_;
  int norm_width_ = 0;
  std::shared_ptr<const Matrix> hidden_;
  std::shared_ptr<const Matrix> output_;
  std::vector<std::shared_ptr<const Vector>> separators_;

  /// What `Activations::indices` holds: the separators' rows, then `patch_order_` for each tile.
  std::vector<std::int32_t> indices_;
  Buffer memory_;
  Activations activations_;
};

}  // namespace tailrace
