#include "engine/worker/host_cache.h"

#include <algorithm>
#include <utility>

#include "base/arithmetic.h"
#include "base/error.h"

namespace tailrace {
namespace {

/// A piece takes a few milliseconds to pin.
constexpr std::size_t kHostPieceBytes = std::size_t{64} << 20U;

}  // namespace

HostCache::HostCache(Device& device, const SchedulerLimits& limits, std::span<const Content> contents) {
  std::size_t bytes = 0;
  for (const Content& content : contents) {
    Region& region = regions_.emplace_back();
    region.pool = content.pool;
    region.device = {content.memory, content.page_bytes};
    region.pages = limits.host_count(content.pool);
    const auto pieces = static_cast<int>(ceil_div(content.page_bytes * region.pages, kHostPieceBytes));
    region.piece_pages = ceil_div(region.pages, pieces);
    region.piece_bytes = round_up(content.page_bytes * region.piece_pages, PageCopier::kPinAlignment);
    region.pinned.resize(ceil_div(region.pages, region.piece_pages));
    region.offset = std::exchange(bytes, bytes + region.piece_bytes * region.pinned.size());
  }
  copier_ = device.create_page_copier(bytes);
  for (std::size_t index = 0; index < contents.size(); ++index) {
    if (contents[index].cache != nullptr) regions_[index].device = copier_->layout_of(*contents[index].cache);
    if (regions_[index].device.page_bytes() != contents[index].page_bytes) {
      throw DeviceError("The device's pages are not of the size that the host cache was planned for.");
    }
  }
}

void HostCache::start(const std::shared_ptr<SharedTransfers>& transfers) {
  const TransferPlan& plan = transfers->plan;
  auto outcome = transfers->outcomes.begin();
  const auto add = [&](std::unique_ptr<Transfer> transfer) {
    under_way_.push_back({std::move(transfer), {transfers, &*outcome++}});
  };
  if (!plan.store.empty()) add(copier_->store(runs_of(plan.store, true)));
  for (const std::vector<PageCopy>& load : plan.loads) add(copier_->load(runs_of(load, false)));
  if (plan.awaited > ended_) under_way_[plan.awaited - ended_ - 1].transfer->wait();
}

bool HostCache::poll() {
  for (; !under_way_.empty(); under_way_.pop_front(), ++ended_) {
    const Started& oldest = under_way_.front();
    const Transfer::State state = oldest.transfer->poll();
    if (state == Transfer::State::under_way) return true;
    if (state == Transfer::State::failed) oldest.outcome->failed = true;
    ++oldest.outcome->ranks_ended;
  }
  return false;
}

// One copy for each run of pages that are neighbours on both sides.
std::vector<PitchedCopy> HostCache::runs_of(std::span<const PageCopy> copies, bool to_host) {
  std::vector<PitchedCopy> runs;
  for (Region& region : regions_) {
    const auto ends_run = [&](const PageCopy& one, const PageCopy& next) {
      return next.pool != one.pool || next.page != one.page + 1 || next.host_page != one.host_page + 1 ||
             next.host_page % region.piece_pages == 0;
    };
    for (auto first = copies.begin(), end = first; first != copies.end(); first = end) {
      end = std::adjacent_find(first, copies.end(), ends_run);
      if (end != copies.end()) ++end;
      if (first->pool != region.pool) continue;
      runs.push_back(copy_of(region, *first, static_cast<int>(end - first), to_host));
    }
  }
  return runs;
}

PitchedCopy HostCache::copy_of(Region& region, const PageCopy& first, int pages, bool to_host) {
  const int piece = first.host_page / region.piece_pages;
  std::byte* start = copier_->host_memory() + region.offset + piece * region.piece_bytes;
  if (!region.pinned[piece]) copier_->pin({start, region.piece_bytes});
  region.pinned[piece] = true;

  const PoolLayout& layout = region.device;
  std::byte* host = start + first.host_page % region.piece_pages * layout.part_bytes;
  std::byte* device = layout.memory + first.page * layout.part_bytes;
  const std::size_t host_pitch = region.piece_pages * layout.part_bytes;
  const std::size_t width = pages * layout.part_bytes;
  if (to_host) return {host, host_pitch, device, layout.pitch, width, layout.parts};
  return {device, layout.pitch, host, host_pitch, width, layout.parts};
}

}  // namespace tailrace
