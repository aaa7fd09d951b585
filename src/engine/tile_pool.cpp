#include "engine/tile_pool.h"

#include <iterator>

namespace tailrace {

void TilePool::begin_step() {
  ++step_;
  tiles_left_ = limits_.batch;
  area_left_ = limits_.step_area();
}

std::optional<TilePool::Claim> TilePool::claim(const TileNeed& tile) {
  if (const auto found = places_.find(tile.key); found != places_.end()) {
    entries_.splice(entries_.end(), entries_, found->second);
    entries_.back().last_step = step_;
    return Claim{entries_.back().slot, false};
  }
  if (tiles_left_ == 0 || tile.area > area_left_) return {};
  auto slot = static_cast<std::int32_t>(entries_.size());
  if (slot == limits_.slots) {
    if (entries_.front().last_step == step_) return {};
    slot = entries_.front().slot;
    places_.erase(entries_.front().key);
    entries_.pop_front();
  }
  --tiles_left_;
  area_left_ -= tile.area;
  places_[tile.key] = entries_.insert(entries_.end(), {tile.key, slot, step_});
  return Claim{slot, true};
}

}  // namespace tailrace
