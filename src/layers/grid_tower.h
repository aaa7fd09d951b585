#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "device/grid.h"
#include "layers/vision_tower.h"

namespace tailrace {

struct GridPicture {
  TileGrid grid;
  // Rank 0 alone is given these two.
  /// Device memory.
  const std::uint8_t* pixels = nullptr;
  /// An f32 row for each feature, in `PatchGrid`'s order.
  Rows features = {};
};

/// One rank's part of a vision transformer that takes each picture whole, and of its projector. It is set up as a
/// `Decoder` is, for pictures of up to `tiles` features together.
///
/// Ranks form a ring as in `VisionTower`, and pass on a picture at a time. Only attention needs all of a picture's rows
/// at once, so all else takes them in bounded parts.
class GridTower {
 public:
  GridTower(const VisionSpec& spec, const Placement& placement, WeightLoader& loader);

  /// A feature's rows.
  int tokens() const { return merge_ * merge_; }
  std::size_t passed_values(int tiles) const { return static_cast<std::size_t>(part_rows(tiles)) * shape_.width; }

  void list_matrices(int tiles, std::vector<MatrixUse>& uses) const;
  std::size_t activation_bytes(int tiles) const;
  void allocate(int tiles);

  /// Every rank calls it with the same grids.
  void encode(std::span<const GridPicture> pictures);

 private:
  struct Activations {
    Rows residual;
    Rows qkv;
    Rows attended;
    /// One part's patches, or the inside of its MLP.
    Rows inner;

    std::array<Rows*, 4> all() { return {&residual, &qkv, &attended, &inner}; }
  };

  struct Block {
    VisionBlock weights;
    bool windowed = false;
  };

  int part_rows(int tiles) const;
  /// The part from row `first` on, which may be empty.
  Rows part_of(const Rows& rows, int first) const;
  PatchGrid patch_grid(TileGrid grid) const { return {grid.columns, grid.rows, settings_.window, merge_}; }
  Activations unplaced_activations(int tiles) const;
  void embed(const GridPicture& picture, const Rows& residual) const;
  void run_blocks(const PatchGrid& grid, const Rows& residual) const;
  void project(const Rows& residual, const Rows& features) const;

  Placement placement_;
  std::shared_ptr<GridOps> ops_;
  VisionShape shape_;
  GridSettings settings_;
  int merge_;
  DType activation_type_;
  PatchFormat format_;
  int patch_width_;
  int mlp_width_;
  std::vector<Block> blocks_;
  // Rank 0 alone has these four.
  std::shared_ptr<const Matrix> patch_projection_;
  Norm last_norm_;
  std::shared_ptr<const Matrix> hidden_;
  std::shared_ptr<const Matrix> output_;

  int part_rows_ = 0;
  Buffer memory_;
  Activations activations_;
};

}  // namespace tailrace
