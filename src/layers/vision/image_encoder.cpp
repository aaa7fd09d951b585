#include "layers/vision/image_encoder.h"

#include <algorithm>
#include <cstring>

#include "base/arithmetic.h"
#include "base/machine.h"

namespace tailrace {
namespace {

constexpr std::size_t kChannels = 3;
/// The device waits while pixels are staged, and one core copies them several times slower than it takes them in.
constexpr int kStagingThreads = 4;
constexpr std::size_t kStagedPieceBytes = std::size_t{512} << 10U;

/// Lines of a picture, to be laid end to end.
struct LineCopy {
  std::byte* to;
  const std::uint8_t* from;
  std::size_t line_bytes;
  int lines = 1;
  std::size_t stride = 0;

  void run() const {
    for (int line = 0; line < lines; ++line) std::memcpy(to + line * line_bytes, from + line * stride, line_bytes);
  }
};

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
    : layout_(spec.layout()), feature_width_(spec.projector.output.stacked_outputs()), tower_(spec, setup) {
  if (setup.shard.rank == 0) projector_.emplace(spec, spec.projector, tower_.tokens(), setup);
  for (const auto& [block, merger] : spec.deepstack) {
    levels_.emplace_back().block = block;
    if (tower_.has_block(block)) levels_.back().merger.emplace(spec, merger, tower_.tokens(), setup);
  }
}

void ImageEncoder::declare(Needs& needs, const TileLimits& limits) const {
  tower_.declare(needs, limits.batch);
  if (projector_) projector_->declare(needs, tower_.gemm_tiles(limits.batch));
  for (const Level& level : levels_) {
    if (level.merger) level.merger->declare(needs, tower_.gemm_tiles(limits.batch));
  }
}

std::size_t ImageEncoder::input_bytes(const TileLimits& limits) const {
  const int area = layout_.whole ? limits.batch * layout_.frames : limits.step_area();
  return pixels_offset(limits.batch) + kChannels * layout_.tile_size * layout_.tile_size * area;
}

ImageEncoder::Buffers ImageEncoder::carve(Arena& arena, const TileLimits& limits) const {
  Buffers buffers{tower_.carve(arena, limits.batch)};
  const Projector* any = projector_ ? &*projector_ : nullptr;
  const int rows = projector_ ? kSeparatorRows + limits.slots * limits.rows : limits.batch * limits.rows;
  for (const Level& level : levels_) {
    buffers.levels.push_back(arena.take_rows(DType::f32, tower_.carries_tap(level.block) ? rows : 0, feature_width_));
    if (level.merger) any = &*level.merger;
  }
  if (any != nullptr) buffers.projector = any->carve(arena, tower_.gemm_tiles(limits.batch));
  if (projector_) buffers.inputs = arena.take<std::byte>(input_bytes(limits));
  return buffers;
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
  for (Level& level : levels_) {
    if (level.merger) level.merger->attach(*placement.device, buffers_.projector);
  }
  if (!projector_) return;
  table_ = table;
  stagers_ = std::make_unique<ThreadPool>(std::min(kStagingThreads, usable_cores(allowed_cpus())));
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
  std::vector<LineCopy> copies;
  for (const auto& [tile, slot] : tasks) {
    const Picture& picture = *tile.picture;
    const auto* next_pixels = reinterpret_cast<const std::uint8_t*>(buffers_.inputs + end);
    if (tile.global || layout_.whole) {
      whole = &picture;
      whole_pixels = next_pixels;
      const std::size_t bytes = picture.pixels().size();
      for (std::size_t done = 0; done < bytes; done += kStagedPieceBytes) {
        copies.push_back({staging + end + done, &picture.pixels()[done], std::min(kStagedPieceBytes, bytes - done)});
      }
      end += bytes;
    }
    if (whole == &picture) {
      *staged++ = {whole_pixels, picture.width(), picture.height() * picture.frames(),
                   tile.left,    tile.top,        tile.global};
      continue;
    }
    *staged++ = {.pixels = next_pixels, .width = size, .height = size};
    const std::size_t stride = picture.width() * kChannels;
    copies.push_back(
        {staging + end, &picture.pixels()[tile.top * stride + tile.left * kChannels], size * kChannels, size, stride});
    end += kChannels * size * size;
  }
  stagers_->for_each(static_cast<int>(copies.size()), [&](int copy, int /*thread*/) { copies[copy].run(); });
  return end;
}

std::vector<TowerTap> ImageEncoder::taps_at(std::span<const RowSpan> places) const {
  std::vector<TowerTap> taps;
  for (std::size_t index = 0; index < levels_.size(); ++index) {
    const auto& [block, merger] = levels_[index];
    const Rows& features = buffers_.levels[index];
    taps.push_back({block, merger ? &*merger : nullptr});
    for (const RowSpan place : places) taps.back().outputs.push_back(features.count > 0 ? place.of(features) : Rows{});
  }
  return taps;
}

void ImageEncoder::assist(std::span<const TileGrid> grids) const {
  std::vector<RowSpan> places;
  for (const TileGrid grid : grids) {
    places.push_back({places.empty() ? 0 : places.back().end(), static_cast<int>(grid.tiles()) * layout_.tile_rows()});
  }
  tower_.forward(placement_, buffers_.tower, grids, {}, taps_at(places));
}

void ImageEncoder::encode(std::span<const TileTask> tasks, std::byte* staging) const {
  placement_.device->upload(buffers_.inputs, staging, stage(tasks, staging));
  std::vector<TileGrid> grids;
  std::vector<RowSpan> places;
  std::vector<Rows> outputs;
  for (const auto& [tile, slot] : tasks) {
    grids.push_back(tile.grid);
    places.push_back(
        {kSeparatorRows + slot * layout_.tile_rows(), static_cast<int>(tile.grid.tiles()) * layout_.tile_rows()});
    outputs.push_back(places.back().of(table_));
  }
  const TowerInputs inputs{reinterpret_cast<const ImageTile*>(buffers_.inputs),
                           reinterpret_cast<const ImageTile*>(staging)};
  projector_->project(tower_.forward(placement_, buffers_.tower, grids, inputs, taps_at(places)), outputs);
}

}  // namespace tailrace
