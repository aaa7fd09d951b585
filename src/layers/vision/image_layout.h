#pragma once

#include <cstdint>
#include <span>

namespace tailrace {

// A table of image features holds the two separators, then each tile's rows.
inline constexpr int kLineSeparatorRow = 0;
inline constexpr int kViewSeparatorRow = 1;
inline constexpr int kSeparatorRows = 2;

struct TileGrid {
  int columns = 0;
  int rows = 0;

  std::int64_t tiles() const { return std::int64_t{columns} * rows; }
};

struct TileLimits {
  /// Encoded tiles that the device holds, and the rows of each.
  int slots = 0;
  int rows = 0;
  /// The most tiles that one step encodes.
  int batch = 0;
  /// The largest picture, in tiles, that can be encoded whole or given a global view; 0 for a model that does neither.
  int picture_area = 0;

  /// The pixels that one step may upload, in tiles.
  int step_area() const { return batch + picture_area; }
};

/// How the features of a picture's tiles are laid out in a prompt.
struct ImageLayout {
  /// Pixels a side.
  int tile_size = 0;
  /// Features a side.
  int side = 0;
  /// False: tile after tile. True: the lines of a global view, the view separator, then lines that run across the whole
  /// picture, with the line separator after every line.
  bool stitched = false;
  /// A tile is one feature, and the tower takes all of a picture's at once.
  bool whole = false;
  /// As in `PatchGrid`, whose order a whole picture's rows have in the table.
  int window = 0;
  /// Of a temporal patch. A picture has this many, or one that stands for them all.
  int frames = 1;
  /// How far a second of video moves M-RoPE's time axis, or 0 in a family whose axis does not count seconds.
  double ticks_per_second = 0;
  /// Whether the decoder places a whole picture's features by M-RoPE, and not as it does tokens.
  bool uses_m_rope = false;
  /// A token of the prompt's own follows each line of a whole picture but the last.
  bool breaks_lines = false;
  /// In the decoder, the rows of each of the tower's inputs see each other both ways. They are adjacent, and in order.
  bool seen_whole = false;
  /// The largest whole picture that the family's processor makes.
  int most_tiles = 0;
  /// The longest side, in tiles, that the tower can place, or 0 for any.
  int longest_side = 0;

  int tile_rows() const { return side * side; }
  TileGrid grid_of(int width, int height) const { return {width / tile_size, height / tile_size}; }
  std::int64_t rows(TileGrid grid) const;
  /// How many of a picture's rows must be in one step.
  std::int64_t rows_seen_together(TileGrid grid) const { return !seen_whole ? 1 : whole ? grid.tiles() : tile_rows(); }
  /// Whether the picture, resized, is one more tile after the grid's. A lone tile is its own global view.
  bool adds_global_tile(TileGrid grid) const { return stitched && grid.tiles() > 1; }

  /// Writes each of the picture's `rows(grid)` places in a table where its tiles, row by row, start at `first_tile`.
  /// A line's break has -1.
  void arrange(TileGrid grid, int first_tile, std::span<std::int32_t> table_rows) const;
};

}  // namespace tailrace
