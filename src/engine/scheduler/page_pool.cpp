#include "engine/scheduler/page_pool.h"

#include <numeric>
#include <utility>

namespace tailrace {

PagePool::PagePool(int pages, int max_idle_pages)
    : max_idle_pages_(max_idle_pages), holders_(pages), free_(pages), idle_places_(pages), index_(pages) {
  std::iota(free_.rbegin(), free_.rend(), 0);
}

std::int32_t PagePool::allocate() {
  if (free_.empty()) withdraw(idle_.front());
  const std::int32_t page = free_.back();
  free_.pop_back();
  holders_[page] = 1;
  return page;
}

void PagePool::share(std::int32_t page) {
  if (holders_[page]++ == 0) idle_.erase(idle_places_[page]);
}

void PagePool::release(std::int32_t page) {
  if (--holders_[page] > 0) return;
  if (!index_.contains(page)) {
    free_.push_back(page);
    return;
  }
  idle_places_[page] = idle_.insert(idle_.end(), page);
  if (idle() > max_idle_pages_) withdraw(idle_.front());
}

PrefixId PagePool::publish(std::int32_t page, std::string key, PrefixId prefix) {
  const auto twin = index_.find(key);
  if (!twin) return index_.insert(std::move(key), page, prefix);
  // An idle twin would be evicted before the pages that follow ours, and strand them.
  if (!is_held(twin->page)) {
    index_.move(twin->page, page);
    free_idle(twin->page);
  }
  return twin->prefix;
}

void PagePool::withdraw(std::int32_t page) {
  index_.erase(page);
  if (!is_held(page)) free_idle(page);
}

void PagePool::free_idle(std::int32_t page) {
  idle_.erase(idle_places_[page]);
  free_.push_back(page);
}

}  // namespace tailrace
