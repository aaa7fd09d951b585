#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "device/communicator.h"
#include "device/device.h"
#include "engine/picture.h"
#include "engine/tile_pool.h"
#include "layers/projector.h"
#include "layers/vision_tower.h"

namespace tailrace {

/// One input of the tower.
struct PictureTile {
  const Picture* picture = nullptr;
  /// The corner, in pixels.
  int left = 0;
  int top = 0;
  /// The whole picture, resized.
  bool global = false;
};

/// In the order in which `ImageLayout::arrange` expects them.
std::vector<PictureTile> tiles_of(const Picture& picture, const ImageLayout& layout);

struct TileOrder {
  PictureTile tile;
  int slot = 0;
};

/// Fills a table of image features on the device, laid out as `ImageLayout` says with one tile a slot.
/// It is set up as a `Decoder` is. Rank 0 alone has the pixels and the table; the others only run their blocks.
class ImageEncoder {
 public:
  ImageEncoder(const VisionSpec& spec, const Placement& placement, WeightLoader& loader);

  int tokens() const { return tower_.tokens(); }
  std::size_t passed_values(const TileLimits& limits) const { return tower_.passed_values(limits.batch); }
  void list_matrices(const TileLimits& limits, std::vector<MatrixUse>& uses) const;
  /// The size of the staging memory that `encode` needs.
  std::size_t input_bytes(const TileLimits& limits) const;
  /// What `allocate` takes.
  std::size_t activation_bytes(const TileLimits& limits) const;
  /// The f32 `table` must outlive the encoder's work.
  void allocate(const TileLimits& limits, const Rows& table);

  /// Enqueues one upload and the tower for one step's tiles. The pictures are no longer needed when it returns, but
  /// `staging` is, until a later fence has passed.
  void encode(std::span<const TileOrder> orders, std::byte* staging);
  /// What the other ranks call meanwhile.
  void assist(int tiles) { tower_.forward(nullptr, tiles); }

 private:
  std::size_t stage(std::span<const TileOrder> orders, std::byte* staging) const;

  Placement placement_;
  ImageLayout layout_;
  VisionTower tower_;
  std::optional<Projector> projector_;
  Buffer inputs_;
  Rows table_;
};

}  // namespace tailrace
