#include "engine/scheduler/image_manager.h"

#include <algorithm>
#include <utility>

namespace tailrace {

ImageManager::Tracked::Tracked(SequenceImages images) : SequenceImages(std::move(images)), slots(tiles.size(), -1) {
  int count = 0;
  for (const TileNeed& need : tiles) first_tiles.push_back(std::exchange(count, count + need.tiles));
}

int ImageManager::tile_of_row(const Tracked& images, int row) const {
  const auto next = std::ranges::upper_bound(images.first_tiles, (row - kSeparatorRows) / tile_rows_);
  return static_cast<int>(next - images.first_tiles.begin()) - 1;
}

int ImageManager::claim(RequestId request, Tracked& images, int start, int rows, std::vector<PlannedTile>& encoded) {
  int last_tile = -1;
  for (int offset = 0; offset < rows; ++offset) {
    const int row = images.row_at(start + offset);
    if (row < kSeparatorRows) continue;
    const int tile = tile_of_row(images, row);
    if (std::exchange(last_tile, tile) == tile) continue;
    const auto claim = cache_.claim(images.tiles[tile]);
    if (!claim) return offset;
    if (claim->is_new) {
      encoded.push_back({request, tile, claim->slot});
      ++tiles_encoded_;
    } else if (images.slots[tile] < 0) {
      ++tiles_reused_;
    }
    images.slots[tile] = claim->slot;
  }
  return rows;
}

std::int32_t ImageManager::device_row(const Tracked& images, int position) const {
  const int row = images.row_at(position);
  if (row < kSeparatorRows) return row;
  const int tile = tile_of_row(images, row);
  return row + (images.slots[tile] - images.first_tiles[tile]) * tile_rows_;
}

RowSpan ImageManager::rows_seen_with(const Tracked& images, int position) const {
  const int row = images.seen_whole ? images.row_at(position) : -1;
  if (row < kSeparatorRows) return {position, 1};
  const int tile = tile_of_row(images, row);
  return {position - (row - kSeparatorRows - images.first_tiles[tile] * tile_rows_),
          images.tiles[tile].tiles * tile_rows_};
}

}  // namespace tailrace
