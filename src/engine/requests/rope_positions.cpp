#include "engine/requests/rope_positions.h"

#include <algorithm>
#include <cstddef>
#include <iterator>

namespace tailrace {

int RopePositions::Placed::position_after(int token) const {
  return position + std::max(grid.columns, grid.rows) + token - first_token - grid.columns * grid.rows;
}

RopePositions::RopePositions(std::span<const ImageSpan> images, const ImageLayout& layout) {
  if (!layout.whole) return;
  for (const auto& [first_token, picture] : images) {
    pictures_.push_back({first_token, first_token, layout.grid_of(picture->width(), picture->height())});
  }
  std::ranges::sort(pictures_, {}, &Placed::first_token);
  for (std::size_t index = 1; index < pictures_.size(); ++index) {
    pictures_[index].position = pictures_[index - 1].position_after(pictures_[index].first_token);
  }
}

void RopePositions::place_among_pictures(BatchRow& row) const {
  const int token = row.position;
  const auto next = std::ranges::upper_bound(pictures_, token, {}, &Placed::first_token);
  if (next == pictures_.begin()) return;
  const Placed& picture = *std::prev(next);
  const int offset = token - picture.first_token;
  if (offset >= picture.grid.tiles()) {
    row.position = picture.position_after(token);
    return;
  }
  row.position = picture.position;
  row.height_offset = offset / picture.grid.columns;
  row.width_offset = offset % picture.grid.columns;
}

}  // namespace tailrace
