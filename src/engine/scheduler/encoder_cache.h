#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <unordered_map>

#include "layers/vision/image_layout.h"

namespace tailrace {

struct TileNeed {
  /// All that decides the tile's rows.
  std::string key;
  /// The pixels that encoding it reads, in tiles.
  int area = 1;
  /// More than 1 for a picture that is encoded whole. Its tiles take adjacent slots, and come and go together.
  int tiles = 1;
};

/// Decides which encoded tiles the device holds. Steps run in order, so a tile is needed only while a step that reads
/// it is being planned: no request holds one, and the one unused longest makes way.
class EncoderCache {
 public:
  struct Claim {
    std::int32_t slot = 0;
    /// Whether this step must encode the tile.
    bool is_new = false;
  };

  explicit EncoderCache(const TileLimits& limits) : limits_(limits) {}

  void begin_step();
  /// Keeps the tile in its slot for this step. Empty if the step can take no more, which is never so of its first.
  std::optional<Claim> claim(const TileNeed& tile);

 private:
  struct Entry {
    std::string key;
    int tiles = 0;
    /// Claims are numbered from 1.
    std::int64_t last_claim = 0;
  };

  std::optional<std::int32_t> choose_slots(int tiles) const;

  TileLimits limits_;
  /// By first slot.
  std::map<std::int32_t, Entry> entries_;
  std::unordered_map<std::string, std::int32_t> places_;
  std::int64_t claims_ = 0;
  std::int64_t claims_before_step_ = 0;
  int tiles_left_ = 0;
  int area_left_ = 0;
};

}  // namespace tailrace
