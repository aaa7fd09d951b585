#include "engine/image_encoder.h"

#include <cstring>
#include <optional>

#include "base/arithmetic.h"
#include "layers/grid_tower.h"
#include "layers/projector.h"
#include "layers/vision_tower.h"

namespace tailrace {
namespace {

constexpr std::size_t kChannels = 3;

/// The inputs are the tiles' descriptions, then their pixels.
std::size_t pixels_offset(std::size_t tiles) { return round_up(tiles * sizeof(ImageTile), 16); }

std::size_t pixel_bytes(const ImageLayout& layout, int tiles) {
  return kChannels * layout.tile_size * layout.tile_size * tiles;
}

/// For a tower that takes square tiles.
class TileEncoder final : public ImageEncoder {
 public:
  TileEncoder(const VisionSpec& spec, const Placement& placement, WeightLoader& loader)
      : placement_(placement), layout_(spec.layout()), tower_(spec, placement, loader) {
    if (placement.rank() == 0) projector_.emplace(spec, tower_.tokens(), placement, loader);
  }

  int tokens() const override { return tower_.tokens(); }
  std::size_t passed_values(const TileLimits& limits) const override { return tower_.passed_values(limits.batch); }

  void list_matrices(const TileLimits& limits, std::vector<MatrixUse>& uses) const override {
    tower_.list_matrices(limits.batch, uses);
    if (projector_) projector_->list_matrices(limits.batch, uses);
  }

  std::size_t input_bytes(const TileLimits& limits) const override {
    return pixels_offset(limits.batch) + pixel_bytes(layout_, limits.step_area());
  }

  std::size_t activation_bytes(const TileLimits& limits) const override {
    return tower_.activation_bytes(limits.batch) +
           (projector_ ? input_bytes(limits) + projector_->activation_bytes(limits.batch) : 0);
  }

  void allocate(const TileLimits& limits, const Rows& table) override {
    tower_.allocate(limits.batch);
    if (!projector_) return;
    inputs_ = placement_.device().allocate(input_bytes(limits));
    table_ = table;
    projector_->allocate(limits.batch);
    if (layout_.stitched) projector_->project_separators(table_.slice(0, kSeparatorRows));
  }

  void encode(std::span<const TileOrder> orders, std::byte* staging) override;
  void assist(std::span<const TileGrid> grids) override { tower_.forward(nullptr, static_cast<int>(grids.size())); }

 private:
  std::size_t stage(std::span<const TileOrder> orders, std::byte* staging) const;

  Placement placement_;
  ImageLayout layout_;
  VisionTower tower_;
  std::optional<Projector> projector_;
  Buffer inputs_;
  Rows table_;
};

// Returns the bytes to upload.
std::size_t TileEncoder::stage(std::span<const TileOrder> orders, std::byte* staging) const {
  const int size = layout_.tile_size;
  auto* staged = reinterpret_cast<ImageTile*>(staging);
  std::size_t end = pixels_offset(orders.size());
  // A global view brings its whole picture, which then serves the tiles that follow it.
  const Picture* whole = nullptr;
  const std::uint8_t* whole_pixels = nullptr;
  for (const auto& [tile, slot] : orders) {
    const Picture& picture = *tile.picture;
    const auto* next_pixels = reinterpret_cast<const std::uint8_t*>(inputs_.get() + end);
    if (tile.global) {
      whole = &picture;
      whole_pixels = next_pixels;
      std::memcpy(staging + end, picture.pixels().data(), picture.pixels().size());
      end += picture.pixels().size();
    }
    if (whole == &picture) {
      *staged++ = {whole_pixels, picture.width(), picture.height(), tile.left, tile.top, tile.global};
      continue;
    }
    *staged++ = {.pixels = next_pixels, .width = size, .height = size};
    for (std::size_t line = tile.top; line < static_cast<std::size_t>(tile.top) + size; ++line) {
      std::memcpy(staging + end, &picture.pixels()[(line * picture.width() + tile.left) * kChannels], size * kChannels);
      end += size * kChannels;
    }
  }
  return end;
}

void TileEncoder::encode(std::span<const TileOrder> orders, std::byte* staging) {
  placement_.device().upload(inputs_.get(), staging, stage(orders, staging));
  std::vector<Rows> outputs;
  for (const TileOrder& order : orders) {
    outputs.push_back(table_.slice(kSeparatorRows + order.slot * layout_.tile_rows(), layout_.tile_rows()));
  }
  const auto* tiles = reinterpret_cast<const ImageTile*>(inputs_.get());
  projector_->project(tower_.forward(tiles, static_cast<int>(orders.size())), outputs);
}

/// For a tower that takes each picture whole.
class PictureEncoder final : public ImageEncoder {
 public:
  PictureEncoder(const VisionSpec& spec, const Placement& placement, WeightLoader& loader)
      : placement_(placement), layout_(spec.layout()), tower_(spec, placement, loader) {}

  int tokens() const override { return tower_.tokens(); }
  std::size_t passed_values(const TileLimits& limits) const override { return tower_.passed_values(limits.batch); }
  std::size_t input_bytes(const TileLimits& limits) const override { return pixel_bytes(layout_, limits.batch); }

  void list_matrices(const TileLimits& limits, std::vector<MatrixUse>& uses) const override {
    tower_.list_matrices(limits.batch, uses);
  }

  std::size_t activation_bytes(const TileLimits& limits) const override {
    return tower_.activation_bytes(limits.batch) + (placement_.rank() == 0 ? input_bytes(limits) : 0);
  }

  void allocate(const TileLimits& limits, const Rows& table) override {
    tower_.allocate(limits.batch);
    if (placement_.rank() == 0) pixels_ = placement_.device().allocate(input_bytes(limits));
    table_ = table;
  }

  void encode(std::span<const TileOrder> orders, std::byte* staging) override {
    std::vector<GridPicture> pictures;
    std::size_t end = 0;
    for (const auto& [tile, slot] : orders) {
      pictures.push_back({tile.grid, reinterpret_cast<const std::uint8_t*>(pixels_.get() + end),
                          table_.slice(kSeparatorRows + slot, static_cast<int>(tile.grid.tiles()))});
      const std::span<const std::uint8_t> pixels = tile.picture->pixels();
      std::memcpy(staging + end, pixels.data(), pixels.size());
      end += pixels.size();
    }
    placement_.device().upload(pixels_.get(), staging, end);
    tower_.encode(pictures);
  }

  void assist(std::span<const TileGrid> grids) override {
    std::vector<GridPicture> pictures;
    for (const TileGrid grid : grids) pictures.push_back({grid});
    tower_.encode(pictures);
  }

 private:
  Placement placement_;
  ImageLayout layout_;
  GridTower tower_;
  Buffer pixels_;
  Rows table_;
};

}  // namespace

std::vector<PictureTile> tiles_of(const Picture& picture, const ImageLayout& layout) {
  const TileGrid grid = layout.grid_of(picture.width(), picture.height());
  if (layout.whole) return {{.picture = &picture, .grid = grid}};
  std::vector<PictureTile> tiles;
  for (int top = 0; top < picture.height(); top += layout.tile_size) {
    for (int left = 0; left < picture.width(); left += layout.tile_size) tiles.push_back({&picture, left, top});
  }
  if (layout.adds_global_tile(grid)) tiles.push_back({.picture = &picture, .global = true});
  return tiles;
}

std::unique_ptr<ImageEncoder> create_image_encoder(const VisionSpec& spec, const Placement& placement,
                                                   WeightLoader& loader) {
  if (spec.tower.grid) return std::make_unique<PictureEncoder>(spec, placement, loader);
  return std::make_unique<TileEncoder>(spec, placement, loader);
}

}  // namespace tailrace
