#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "base/thread_pool.h"
#include "layers/vision/picture.h"
#include "layers/vision/projector.h"
#include "layers/vision/tower.h"

namespace tailrace {

/// One input of the tower.
struct PictureTile {
  const Picture* picture = nullptr;
  /// The corner, in pixels.
  int left = 0;
  int top = 0;
  /// The whole picture, resized.
  bool global = false;
  /// More than one tile if the tower takes the picture whole.
  TileGrid grid = {1, 1};
};

/// In the order in which `ImageLayout::arrange` expects them.
std::vector<PictureTile> tiles_of(const Picture& picture, const ImageLayout& layout);

struct TileTask {
  PictureTile tile;
  int slot = 0;
};

/// Fills a table of image features on the device, laid out as `ImageLayout` says with one tile a slot.
/// It is set up as a `Decoder` is. Rank 0 alone has the pixels and the table; the others only run their blocks.
class ImageEncoder {
 public:
  ImageEncoder(const VisionSpec& spec, const LayerSetup& setup);

  /// A tile's rows in the tower.
  int tokens() const { return tower_.tokens(); }
  std::size_t passed_values(const TileLimits& limits) const { return tower_.passed_values(limits.batch); }
  void declare(Needs& needs, const TileLimits& limits) const;
  /// The size of the staging memory that `encode` needs.
  std::size_t input_bytes(const TileLimits& limits) const;
  /// What `allocate` takes.
  std::size_t activation_bytes(const TileLimits& limits) const;
  /// The f32 `table` must outlive the encoder's work.
  void allocate(const Placement& placement, const TileLimits& limits, const Rows& table);
  /// On rank 0, a table for each level of DeepStack, with the same places as that one.
  const std::vector<Rows>& deepstack_tables() const { return buffers_.levels; }

  /// Enqueues one upload and the tower for one step's tiles. The pictures are no longer needed when it returns, but
  /// `staging` is, until a later fence has passed.
  void encode(std::span<const TileTask> tasks, std::byte* staging) const;
  /// What the other ranks call meanwhile, with each task's `PictureTile::grid`.
  void assist(std::span<const TileGrid> grids) const;

 private:
  struct Buffers {
    VisionTower::Buffers tower;
    /// The mergers share them.
    Projector::Buffers projector = {};
    /// DeepStack's features. The ranks above 0 hold only one step's, of the levels that they carry.
    std::vector<Rows> levels = {};
    /// On rank 0: the tiles' descriptions, then their pixels.
    std::byte* inputs = nullptr;
  };

  struct Level {
    int block = 0;
    /// On the rank that has the block.
    std::optional<Projector> merger = {};
  };

  Buffers carve(Arena& arena, const TileLimits& limits) const;
  std::size_t stage(std::span<const TileTask> tasks, std::byte* staging) const;
  /// `places` has each input's rows of a level.
  std::vector<TowerTap> taps_at(std::span<const RowSpan> places) const;

  ImageLayout layout_;
  int feature_width_;
  VisionTower tower_;
  std::optional<Projector> projector_;
  std::vector<Level> levels_;

  Placement placement_;
  Buffer memory_;
  Buffers buffers_;
  Rows table_;
  std::unique_ptr<ThreadPool> stagers_;
};

}  // namespace tailrace
