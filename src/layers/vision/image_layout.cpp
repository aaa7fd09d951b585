#include "layers/vision/image_layout.h"

#include <algorithm>
#include <numeric>

#include "device/grid.h"

namespace tailrace {

std::int64_t ImageLayout::rows(TileGrid grid) const {
  if (!stitched) return grid.tiles() * tile_rows() + (breaks_lines ? grid.rows - 1 : 0);
  return (grid.tiles() + 1) * tile_rows() + 1 + (std::int64_t{grid.rows} + 1) * side;
}

void ImageLayout::arrange(TileGrid grid, int first_tile, std::span<std::int32_t> table_rows) const {
  const int first_row = kSeparatorRows + first_tile * tile_rows();
  if (whole) {
    const PatchGrid order{grid.columns, grid.rows, window};
    const int line = grid.columns + (breaks_lines ? 1 : 0);
    std::ranges::fill(table_rows, -1);
    for (int feature = 0; feature < order.features(); ++feature) {
      const GridPlace place = order.feature_place(feature);
      table_rows[place.y * line + place.x] = first_row + feature;
    }
    return;
  }
  if (!stitched) {
    std::iota(table_rows.begin(), table_rows.end(), first_row);
    return;
  }
  auto next = table_rows.begin();
  const auto write_lines = [&](int leftmost, int tiles) {
    for (int line = 0; line < side; ++line) {
      for (int tile = leftmost; tile < leftmost + tiles; ++tile, next += side) {
        std::iota(next, next + side, first_row + tile * tile_rows() + line * side);
      }
      *next++ = kLineSeparatorRow;
    }
  };
  write_lines(adds_global_tile(grid) ? grid.columns * grid.rows : 0, 1);
  *next++ = kViewSeparatorRow;
  for (int row = 0; row < grid.rows; ++row) write_lines(row * grid.columns, grid.columns);
}

}  // namespace tailrace
