#include "engine/scheduler/encoder_cache.h"

#include <algorithm>

namespace tailrace {

void EncoderCache::begin_step() {
  claims_before_step_ = claims_;
  tiles_left_ = limits_.batch;
  area_left_ = limits_.step_area();
}

std::optional<EncoderCache::Claim> EncoderCache::claim(const TileNeed& tile) {
  if (const auto found = places_.find(tile.key); found != places_.end()) {
    entries_.at(found->second).last_claim = ++claims_;
    return Claim{found->second, false};
  }
  if (tile.tiles > tiles_left_ || tile.area > area_left_) return {};
  const std::optional<std::int32_t> slot = choose_slots(tile.tiles);
  if (!slot) return {};
  for (auto old = entries_.lower_bound(*slot); old != entries_.end() && old->first < *slot + tile.tiles;) {
    places_.erase(old->second.key);
    old = entries_.erase(old);
  }
  tiles_left_ -= tile.tiles;
  area_left_ -= tile.area;
  entries_[*slot] = {tile.key, tile.tiles, ++claims_};
  places_[tile.key] = *slot;
  return Claim{*slot, true};
}

// The first of the run whose latest use is longest ago, and before this step. A best run starts where an entry ends.
std::optional<std::int32_t> EncoderCache::choose_slots(int tiles) const {
  std::optional<std::int32_t> best;
  std::int64_t best_claim = claims_before_step_ + 1;
  std::int32_t start = 0;
  for (auto next = entries_.begin(); start + tiles <= limits_.slots; ++next) {
    std::int64_t latest = 0;
    for (auto in = next; in != entries_.end() && in->first < start + tiles && latest < best_claim; ++in) {
      latest = std::max(latest, in->second.last_claim);
    }
    if (latest < best_claim) {
      best = start;
      best_claim = latest;
    }
    if (next == entries_.end()) break;
    start = next->first + next->second.tiles;
  }
  return best;
}

}  // namespace tailrace
