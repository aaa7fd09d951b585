#include "engine/image_encoder.h"

#include <cstring>

#include "base/arithmetic.h"

namespace tailrace {
namespace {

constexpr std::size_t kChannels = 3;

/// The inputs are the tiles' descriptions, then their pixels.
std::size_t pixels_offset(std::size_t tiles) { return round_up(tiles * sizeof(ImageTile), 16); }

}  // namespace

std::vector<PictureTile> tiles_of(const Picture& picture, const ImageLayout& layout) {
  std::vector<PictureTile> tiles;
  for (int top = 0; top < picture.height(); top += layout.tile_size) {
    for (int left = 0; left < picture.width(); left += layout.tile_size) tiles.push_back({&picture, left, top});
  }
  if (layout.adds_global_tile(layout.grid_of(picture.width(), picture.height()))) {
    tiles.push_back({.picture = &picture, .global = true});
  }
  return tiles;
}

ImageEncoder::ImageEncoder(const VisionSpec& spec, const Placement& placement, WeightLoader& loader)
    : placement_(placement), layout_(spec.layout()), tower_(spec, placement_, loader) {
  if (placement.rank() == 0) projector_.emplace(spec, tower_.tokens(), placement_, loader);
}

void ImageEncoder::list_matrices(const TileLimits& limits, std::vector<MatrixUse>& uses) const {
  tower_.list_matrices(limits.batch, uses);
  if (projector_) projector_->list_matrices(limits.batch, uses);
}

std::size_t ImageEncoder::input_bytes(const TileLimits& limits) const {
  return pixels_offset(limits.batch) + kChannels * layout_.tile_size * layout_.tile_size * limits.step_area();
}

std::size_t ImageEncoder::activation_bytes(const TileLimits& limits) const {
  return tower_.activation_bytes(limits.batch) +
         (projector_ ? input_bytes(limits) + projector_->activation_bytes(limits.batch) : 0);
}

void ImageEncoder::allocate(const TileLimits& limits, const Rows& table) {
  tower_.allocate(limits.batch);
  if (!projector_) return;
  inputs_ = placement_.device().allocate(input_bytes(limits));
  table_ = table;
  projector_->allocate(limits.batch);
  if (layout_.stitched) projector_->project_separators(table_.slice(0, kSeparatorRows));
}

// Returns the bytes to upload.
std::size_t ImageEncoder::stage(std::span<const TileOrder> orders, std::byte* staging) const {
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

void ImageEncoder::encode(std::span<const TileOrder> orders, std::byte* staging) {
  placement_.device().upload(inputs_.get(), staging, stage(orders, staging));
  std::vector<Rows> outputs;
  for (const TileOrder& order : orders) {
    outputs.push_back(table_.slice(kSeparatorRows + order.slot * layout_.tile_rows(), layout_.tile_rows()));
  }
  const auto* tiles = reinterpret_cast<const ImageTile*>(inputs_.get());
  projector_->project(tower_.forward(tiles, static_cast<int>(orders.size())), outputs);
}

}  // namespace tailrace
