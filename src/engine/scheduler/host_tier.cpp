#include "engine/scheduler/host_tier.h"

#include <algorithm>
#include <utility>

namespace tailrace {
namespace {

std::pair<PoolKind, std::int32_t> host_place(const PageCopy& copy) { return {copy.pool, copy.host_page}; }

}  // namespace

HostTier::HostTier(const SchedulerLimits& limits, const std::array<PagePool*, 3>& device_pools) {
  for (PagePool* device : device_pools) {
    const int pages = limits.host_count(static_cast<PoolKind>(sides_.size()));
    sides_.push_back({device, PagePool(pages, pages), std::vector<std::int64_t>(pages > 0 ? device->pages() : 0),
                      std::vector<std::int64_t>(pages)});
  }
}

HostTier::Counts HostTier::counts() const {
  Counts counts = counts_;
  const PagePool& pool = side(PoolKind::cache).host;
  counts.pages_cached = pool.idle() + pool.in_use();
  return counts;
}

int HostTier::pages_held() const {
  int held = 0;
  for (const Side& each : sides_) held += each.device->in_use() + each.host.in_use();
  return held;
}

std::optional<PrefixIndex::Entry> HostTier::find(PoolKind pool, const std::string& key) const {
  return exists() ? side(pool).host.find(key) : std::nullopt;
}

void HostTier::keep(PoolKind pool, const std::string& key) {
  if (!exists()) return;
  auto& [device, host, read_by, written_by] = side(pool);
  if (const auto copy = host.find(key)) {
    host.share(copy->page);
    host.release(copy->page);
    return;
  }
  const auto original = device->find(key);
  if (!original || host.available() == 0) return;
  const std::int32_t host_page = host.allocate();
  host.publish(host_page, key, original->prefix);
  host.release(host_page);
  read_by[original->page] = written_by[host_page] = next_number();
  store_.push_back({pool, original->page, host_page});
}

void HostTier::keep(PoolKind pool, std::int32_t page) {
  const PrefixIndex& index = side(pool).device->index();
  if (exists() && index.contains(page)) keep(pool, index.key_of(page));
}

void HostTier::forget(PoolKind pool, const std::string& key) {
  for (PagePool* tier : {side(pool).device, &side(pool).host}) {
    if (const auto hit = tier->find(key)) tier->withdraw(hit->page);
  }
}

LoadId HostTier::load(std::vector<PageCopy> copies) {
  for (const PageCopy& copy : copies) {
    side(copy.pool).device->share(copy.page);
    side(copy.pool).host.share(copy.host_page);
  }
  loads_.push_back({++last_load_, std::move(copies)});
  return last_load_;
}

void HostTier::plan(StepPlan& step, int columns) {
  TransferPlan& transfers = step.transfers;
  // A small tier may have given a page out twice, and then the later copy counts.
  std::ranges::reverse(store_);
  std::ranges::stable_sort(store_, {}, host_place);
  store_.erase(std::ranges::unique(store_, {}, host_place).begin(), store_.end());
  transfers = {.store = std::exchange(store_, {}), .loads = {}};
  if (!transfers.store.empty()) under_way_.push_back({0, transfers.store});
  for (Started& load : std::exchange(loads_, {})) {
    transfers.loads.push_back(load.copies);
    under_way_.push_back(std::move(load));
  }
  if (under_way_.empty()) return;
  if (const std::int64_t store = last_store_overwritten(step, columns); store > ended_) transfers.awaited = store;
}

std::int64_t HostTier::last_store_overwritten(const StepPlan& step, int columns) const {
  std::int64_t last = 0;
  const auto writes = [&](PoolKind pool, std::int32_t page) {
    if (const auto& read_by = side(pool).read_by; !read_by.empty()) last = std::max(last, read_by[page]);
  };
  for (const Chunk& chunk : step.chunks) {
    for (int block = chunk.start / kPageTokens; block < chunk.blocks(); ++block) {
      const std::int32_t* pages = &step.pages[static_cast<std::size_t>(chunk.first_block + block) * columns];
      writes(PoolKind::history, pages[0]);
      if (block * kPageTokens >= chunk.end()) continue;
      for (int column = 1; column < columns; ++column) writes(PoolKind::cache, pages[column]);
    }
    writes(PoolKind::states, chunk.states.state);
    for (const Snapshot& snapshot : chunk.states.snapshots) {
      if (snapshot.tokens > 0) writes(PoolKind::states, snapshot.state);
    }
  }
  return last;
}

HostTier::EndedLoad HostTier::end_transfer(bool succeeded) {
  const Started transfer = std::move(under_way_.front());
  under_way_.pop_front();
  ++ended_;
  counts_.failed_transfers += succeeded ? 0 : 1;
  if (transfer.load != 0) {
    succeeded = end_load(transfer, succeeded);
  } else if (!succeeded) {
    drop_store(transfer);
  }
  const auto pages = succeeded ? std::ranges::count(transfer.copies, PoolKind::cache, &PageCopy::pool) : 0;
  (transfer.load != 0 ? counts_.pages_loaded : counts_.pages_stored) += pages;
  return {transfer.load, succeeded};
}

void HostTier::drop_store(const Started& store) {
  for (const PageCopy& copy : store.copies) {
    Side& own = side(copy.pool);
    const bool is_its_copy = own.written_by[copy.host_page] == ended_ && own.host.index().contains(copy.host_page);
    if (is_its_copy) own.host.withdraw(copy.host_page);
  }
}

bool HostTier::end_load(const Started& load, bool succeeded) {
  const auto is_published = [this](const PageCopy& copy) {
    return side(copy.pool).host.index().contains(copy.host_page);
  };
  // A source has been withdrawn if its own store failed, or if its request did.
  const bool is_sound = succeeded && std::ranges::all_of(load.copies, is_published);
  for (const PageCopy& copy : load.copies) {
    Side& own = side(copy.pool);
    if (is_sound && copy.pool != PoolKind::states) {
      const std::string& key = own.host.index().key_of(copy.host_page);
      own.device->publish(copy.page, key, own.host.find(key)->prefix);
    }
    // So that the next try recomputes.
    if (!succeeded && is_published(copy)) own.host.withdraw(copy.host_page);
    own.device->release(copy.page);
    own.host.release(copy.host_page);
  }
  return is_sound;
}

}  // namespace tailrace
