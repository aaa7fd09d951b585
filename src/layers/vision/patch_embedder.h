#pragma once

#include <memory>

#include "device/common/arena.h"
#include "device/grid.h"
#include "layers/placement.h"
#include "layers/vision/spec.h"

namespace tailrace {

/// A tower's inputs, from some one on: the same list in two memories. Each is a tile, or a whole picture,
/// whose height counts all its frames.
struct TowerInputs {
  const ImageTile* on_device = nullptr;
  const ImageTile* on_host = nullptr;
};

/// Makes a tower's first residual from pixels.
class PatchEmbedder {
 public:
  virtual ~PatchEmbedder() = default;

  virtual const Matrix& projection() const = 0;
  /// What `run` needs for so many rows.
  virtual std::size_t scratch_bytes(int rows) const = 0;
  /// Writes `rows`, which are whole tiles' and start at `first_row` of the inputs. `grid` is a whole picture's.
  virtual void run(Device& device, const TowerInputs& inputs, const PatchGrid& grid, int first_row, const Rows& rows,
                   Arena scratch) const = 0;
};

std::unique_ptr<PatchEmbedder> create_patch_embedder(const VisionSpec& spec, const LayerSetup& setup);

}  // namespace tailrace
