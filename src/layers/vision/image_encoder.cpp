#include "layers/vision/image_encoder.h"

#include <cstring>

#include "base/arithmetic.h"

namespace tailrace {
namespace {

constexpr std::size_t kChannels = 3;

std::size_t pixels_offset(std::size_t tiles) { return round_up(tiles * sizeof(ImageTile), 16); }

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

ImageEncoder::ImageEncoder(const VisionSpec& spec, const LayerSetup& setup)
    : layout_(spec.layout()), tower_(spec, setup) {
  if (setup.shard.rank == 0) projector_.emplace(spec, tower_.tokens(), setup);
}

void ImageEncoder::declare(Needs& needs, const TileLimits& limits) const {
  tower_.declare(needs, limits.batch);
  if (projector_) projector_->declare(needs, tower_.gemm_tiles(limits.batch));
}

std::size_t ImageEncoder::input_bytes(const TileLimits& limits) const {
  const int area = layout_.whole ? limits.batch : limits.step_area();
  return pixels_offset(limits.batch) + kChannels * layout_.tile_size * layout_.tile_size * area;
}

ImageEncoder::Buffers ImageEncoder::carve(Arena& arena, const TileLimits& limits) const {
  if (!projector_) return {tower_.carve(arena, limits.batch)};
  return {tower_.carve(arena, limits.batch), projector_->carve(arena, tower_.gemm_tiles(limits.batch)),
          arena.take<std::byte>(input_bytes(limits))};
}

std::size_t ImageEncoder::activation_bytes(const TileLimits& limits) const {
  Arena arena;
  carve(arena, limits);
  return arena.bytes();
}

void ImageEncoder::allocate(const Placement& placement, const TileLimits& limits, const Rows& table) {
  placement_ = placement;
  memory_ = placement.device->allocate(activation_bytes(limits));
  Arena arena(memory_.get());
  buffers_ = carve(arena, limits);
  if (!projector_) return;
  table_ = table;
  projector_->attach(*placement.device, buffers_.projector);
  if (layout_.stitched) projector_->project_separators(table_.slice(0, kSeparatorRows));
}

// Returns the bytes to upload.
std::size_t ImageEncoder::stage(std::span<const TileTask> tasks, std::byte* staging) const {
  const int size = layout_.tile_size;
  auto* staged = reinterpret_cast<ImageTile*>(staging);
  std::size_t end = pixels_offset(tasks.size());
  // A global view brings its whole picture, which then serves the tiles that follow it.
  const Picture* whole = nullptr;
  const std::uint8_t* whole_pixels = nullptr;
  for (const auto& [tile, slot] : tasks) {
    const Picture& picture = *tile.picture;
    const auto* next_pixels = reinterpret_cast<const std::uint8_t*>(buffers_.inputs + end);
    if (tile.global || layout_.whole) {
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

void ImageEncoder::encode(std::span<const TileTask> tasks, std::byte* staging) const {
  placement_.device->upload(buffers_.inputs, staging, stage(tasks, staging));
  std::vector<TileGrid> grids;
  std::vector<Rows> outputs;
  for (const auto& [tile, slot] : tasks) {
    grids.push_back(tile.grid);
    outputs.push_back(table_.slice(kSeparatorRows + slot * layout_.tile_rows(),
                                   static_cast<int>(tile.grid.tiles()) * layout_.tile_rows()));
  }
  const TowerInputs inputs{reinterpret_cast<const ImageTile*>(buffers_.inputs),
                           reinterpret_cast<const ImageTile*>(staging)};
  projector_->project(tower_.forward(placement_, buffers_.tower, grids, inputs), outputs);
}

}  // namespace tailrace
