#pragma once

#include <cstdint>
#include <list>
#include <optional>
#include <string>
#include <unordered_map>

namespace tailrace {

struct TileLimits {
  /// Encoded tiles that the device holds, and the rows of each.
  int slots = 0;
  int rows = 0;
  /// The most tiles that one step encodes.
  int batch = 0;
  /// The largest picture, in tiles, whose global view can be made; 0 for a model that has none.
  int picture_area = 0;

  /// The pixels that one step may upload, in tiles.
  int step_area() const { return batch + picture_area; }
};

struct TileNeed {
  /// All that decides the tile's rows.
  std::string key;
  /// The pixels that encoding it reads, in tiles.
  int area = 1;
};

/// Decides which encoded tiles the device holds. Steps run in order, so a tile is needed only while a step that reads
/// it is being planned: no request holds one, and the one unused longest makes way.
class TilePool {
 public:
  struct Claim {
    std::int32_t slot = 0;
    /// Whether this step must encode the tile.
    bool is_new = false;
  };

  explicit TilePool(const TileLimits& limits) : limits_(limits) {}

  void begin_step();
  /// Keeps the tile in its slot for this step. Empty if the step can take no more, which is never so of its first.
  std::optional<Claim> claim(const TileNeed& tile);

 private:
  struct Entry {
    std::string key;
    std::int32_t slot = 0;
    std::int64_t last_step = 0;
  };

  TileLimits limits_;
  /// Longest unused first.
  std::list<Entry> entries_;
  std::unordered_map<std::string, std::list<Entry>::iterator> places_;
  std::int64_t step_ = 0;
  int tiles_left_ = 0;
  int area_left_ = 0;
};

}  // namespace tailrace
