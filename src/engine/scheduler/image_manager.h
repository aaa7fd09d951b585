#pragma once

#include <cstdint>
#include <vector>

#include "engine/scheduler/encoder_cache.h"
#include "engine/scheduler/step_plan.h"

namespace tailrace {

/// A sequence's images, as tiles and the rows that those make.
struct SequenceImages {
  std::vector<TileNeed> tiles{};
  /// By position, from the first: a row of the table that `tiles` would make, or -1. Later positions have none.
  std::vector<std::int32_t> rows{};
  /// As in `ImageLayout`.
  bool seen_whole = false;
};

/// Has each step encode the tiles that its rows need and the device lacks.
class ImageManager {
 public:
  struct Tracked : SequenceImages {
    Tracked() = default;
    explicit Tracked(SequenceImages images);

    int row_at(int position) const { return position < std::ssize(rows) ? rows[position] : -1; }

    // By entry of `tiles`: its first tile's place in the sequence's own table, and its slot when last claimed, or -1.
    std::vector<std::int32_t> first_tiles;
    std::vector<std::int32_t> slots;
  };

  explicit ImageManager(const TileLimits& limits) : tile_rows_(limits.rows), cache_(limits) {}

  void begin_step() { cache_.begin_step(); }
  /// Returns how many of the `rows` from position `start` on have their tiles in this step, and adds to `encoded`.
  int claim(RequestId request, Tracked& images, int start, int rows, std::vector<PlannedTile>& encoded);
  /// For a claimed position: the row of the device's image features, or -1.
  std::int32_t device_row(const Tracked& images, int position) const;

  /// The rows of the tile at `position` that see each other, and so must end in one step. Any other row is alone.
  RowSpan rows_seen_with(const Tracked& images, int position) const;

  std::int64_t tiles_encoded() const { return tiles_encoded_; }
  std::int64_t tiles_reused() const { return tiles_reused_; }

 private:
  /// The entry of `tiles` that makes a row of the sequence's table.
  int tile_of_row(const Tracked& images, int row) const;

  int tile_rows_;
  EncoderCache cache_;
  std::int64_t tiles_encoded_ = 0;
  std::int64_t tiles_reused_ = 0;
};

}  // namespace tailrace
