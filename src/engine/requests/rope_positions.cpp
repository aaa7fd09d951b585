#include "engine/requests/rope_positions.h"

#include <algorithm>
#include <cstddef>
#include <iterator>

namespace tailrace {

int RopePositions::Placed::position_after(int token) const {
  return position + std::max({grid.columns, grid.rows, tick.value_or(0) + 1}) + token - first_token -
         grid.columns * grid.rows;
}

RopePositions::RopePositions(std::span<const ImageSpan> images, const ImageLayout& layout) {
  if (!layout.uses_m_rope) return;
  for (const auto& [first_token, picture] : images) {
    pictures_.push_back(
        {first_token, first_token, layout.grid_of(picture->width(), picture->height()), picture->tick()});
  }
  std::ranges::sort(pictures_, {}, &Placed::first_token);
  for (std::size_t index = 1; index < pictures_.size(); ++index) {
    const Placed& before = pictures_[index - 1];
    Placed& picture = pictures_[index];
    picture.position = picture.tick ? before.position : before.position_after(picture.first_token);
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
  const int tick = picture.tick.value_or(0);
  row.position = picture.position + tick;
  row.height_offset = offset / picture.grid.columns - tick;
  row.width_offset = offset % picture.grid.columns - tick;
}

}  // namespace tailrace
