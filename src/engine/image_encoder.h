#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "device/communicator.h"
#include "device/device.h"
#include "engine/picture.h"
#include "engine/tile_pool.h"
#include "layers/placement.h"
#include "layers/vision_spec.h"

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

struct TileOrder {
  PictureTile tile;
  int slot = 0;
};

/// Fills a table of image features on the device, laid out as `ImageLayout` says with one tile a slot.
/// It is set up as a `Decoder` is. Rank 0 alone has the pixels and the table; the others only run their blocks.
class ImageEncoder {
 public:
  virtual ~ImageEncoder() = default;

  /// A tile's rows in the tower.
  virtual int tokens() const = 0;
  virtual std::size_t passed_values(const TileLimits& limits) const = 0;
  virtual void list_matrices(const TileLimits& limits, std::vector<MatrixUse>& uses) const = 0;
  /// The size of the staging memory that `encode` needs.
  virtual std::size_t input_bytes(const TileLimits& limits) const = 0;
  /// What `allocate` takes.
  virtual std::size_t activation_bytes(const TileLimits& limits) const = 0;
  /// The f32 `table` must outlive the encoder's work.
  virtual void allocate(const TileLimits& limits, const Rows& table) = 0;

  /// Enqueues one upload and the tower for one step's tiles. The pictures are no longer needed when it returns, but
  /// `staging` is, until a later fence has passed.
  virtual void encode(std::span<const TileOrder> orders, std::byte* staging) = 0;
  /// What the other ranks call meanwhile, with each order's `PictureTile::grid`.
  virtual void assist(std::span<const TileGrid> grids) = 0;
};

std::unique_ptr<ImageEncoder> create_image_encoder(const VisionSpec& spec, const Placement& placement,
                                                   WeightLoader& loader);

}  // namespace tailrace
