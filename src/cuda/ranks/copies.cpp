#include <algorithm>
#include <array>

#include "cuda/ranks/communicators.h"
#include "cuda/rows/rows.h"
#include "device/common/barrier.h"

namespace tailrace::cuda {
namespace {

/// What a rank shows the others at a barrier.
struct Offer {
  Rows rows;
  OwnedEvent ready = create_event();
};

struct Group {
  Group(std::span<Device* const> devices, CopyRoute way) : route(way), barrier(std::ssize(devices)) {
    for (Device* device : devices) {
      queues.emplace_back(&queue_of(*device))->select();
      offers.emplace_back();
    }
  }

  CopyRoute route;
  std::vector<GpuQueue*> queues;
  /// Used in turn, since a rank can be one barrier ahead of another.
  std::vector<std::array<Offer, 2>> offers;
  Barrier barrier;
};

class CopyCommunicator final : public Communicator {
 public:
  CopyCommunicator(std::shared_ptr<Group> group, int rank)
      : group_(std::move(group)), queue_(*group_->queues[rank]), rank_(rank) {}

  int rank() const override { return rank_; }
  int ranks() const override { return std::ssize(group_->queues); }
  bool fits_in_graphs() const override { return false; }

  std::size_t scratch_bytes(const CommunicatorLimits& limits) const override {
    const bool one_gpu = std::ranges::all_of(group_->queues, [&](const GpuQueue* other) { return is_here(*other); });
    return rank_ != 0 || one_gpu ? 0 : sizeof(float) * limits.rows * limits.width;
  }

  void reserve(const CommunicatorLimits& limits) override {
    queue_.select();
    arrivals_ = allocate_on_gpu(scratch_bytes(limits));
    if (group_->route == CopyRoute::direct) return;
    const auto values_in = [](std::size_t rows, int width) { return rows * width; };
    staged_ = allocate_pinned(sizeof(float) * std::max({values_in(limits.rows, limits.width), limits.passed_values,
                                                        values_in(limits.joined_rows, limits.part_width)}));
  }

  void all_reduce(const Rows& rows) override {
    if (rows.count == 0) return;
    meet(rank_ == 0 ? Rows{} : rows);
    for (int other = 1; rank_ == 0 && other < ranks(); ++other) {
      Rows theirs = offer_of(other).rows;
      if (!is_here(*group_->queues[other])) {
        queue_.copy(arrivals_.get(), theirs.data, theirs.bytes());
        theirs.data = arrivals_.get();
      }
      add_rows(queue_.launcher(), theirs, rows);
    }
    meet(rank_ == 0 ? rows : Rows{});
    if (rank_ != 0) queue_.copy(rows.data, offer_of(0).rows.data, rows.bytes());
    meet({});
  }

  void join_columns(const Rows& part, std::span<const int> edges, const Rows& whole) override {
    if (whole.count == 0) return;
    meet(part);
    for (int other = 0; other < ranks(); ++other) queue_.copy_columns(offer_of(other).rows, edges[other], whole);
    meet({});
  }

  void pass_on(const Rows& sent, const Rows& received) override {
    meet(sent);
    queue_.copy(received.data, offer_of((rank_ + ranks() - 1) % ranks()).rows.data, received.bytes());
    meet({});
  }

  void abort(const std::string& reason) override {
    for (GpuQueue* queue : group_->queues) queue->fail(reason);
    group_->barrier.abort(reason);
  }

 private:
  bool is_here(const GpuQueue& other) const {
    return group_->route == CopyRoute::direct && other.gpu() == queue_.gpu();
  }
  Offer& offer_of(int rank) { return group_->offers[rank][turn_]; }

  /// Offers `rows`, and puts this rank's later work behind all that every rank has enqueued so far.
  void meet(const Rows& rows) {
    queue_.select();
    turn_ = 1 - turn_;
    offer_of(rank_).rows = rows;
    if (staged_) {
      queue_.copy(staged_.get(), rows.data, rows.bytes());
      offer_of(rank_).rows.data = staged_.get();
    }
    check(cudaEventRecord(offer_of(rank_).ready.get(), queue_.stream()), "signalling the other ranks");
    group_->barrier.arrive();
    for (int other = 0; other < ranks(); ++other) {
      if (other == rank_) continue;
      check(cudaStreamWaitEvent(queue_.stream(), offer_of(other).ready.get(), 0), "waiting for another rank");
    }
    queue_.launcher().separate();
  }

  std::shared_ptr<Group> group_;
  GpuQueue& queue_;
  int rank_;
  int turn_ = 0;
  /// Another GPU's rows, on their way into rank 0's sum.
  Buffer arrivals_;
  /// What it offers, on the route through the host. The others have read it by the next barrier.
  Buffer staged_;
};

}  // namespace

Communicators join_by_copies(std::span<Device* const> devices, CopyRoute route) {
  const auto group = std::make_shared<Group>(devices, route);
  Communicators joined;
  for (int rank = 0; rank < std::ssize(devices); ++rank)
    joined.ranks.push_back(std::make_unique<CopyCommunicator>(group, rank));
  return joined;
}

}  // namespace tailrace::cuda
