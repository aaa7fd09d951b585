#include <algorithm>
#include <limits>

#include "base/error.h"
#include "cuda/ranks/communicators.h"
#include "cuda/ranks/nccl_link.h"

namespace tailrace::cuda {
namespace {

/// What NCCL takes on a card when it first needs another way to connect.
constexpr std::size_t kLaterConnectionBytes = std::size_t{256} << 20U;

using Links = std::vector<std::unique_ptr<NcclLink>>;

std::size_t values_in(const Rows& rows) { return rows.bytes() / sizeof(float); }

/// Keeps the first failure among a group's calls.
void note(Nccl::Status& outcome, Nccl::Status status) {
  if (outcome == Nccl::kSuccess && status != Nccl::kInProgress) outcome = status;
}

class NcclCommunicator final : public Communicator {
 public:
  /// `links` are those of the whole process, and `own` is one of them.
  NcclCommunicator(std::shared_ptr<Links> links, NcclLink& own, int rank, int ranks)
      : links_(std::move(links)), link_(own), nccl_(own.nccl()), queue_(own.queue()), rank_(rank), ranks_(ranks) {}

  int rank() const override { return rank_; }
  int ranks() const override { return ranks_; }
  bool is_replayable() const override { return replayable_; }

  std::size_t scratch_bytes(const CommunicatorLimits& limits) const override {
    return parts_bytes(limits) + kLaterConnectionBytes;
  }

  void reserve(const CommunicatorLimits& limits) override {
    queue_.select();
    parts_ = allocate_on_card(parts_bytes(limits));
  }

  void all_reduce(const Rows& rows) override {
    if (rows.count == 0) return;
    link_.call([&](Nccl::Comm* comm) {
      return nccl_.all_reduce(rows.data, rows.data, values_in(rows), Nccl::kFloat32, Nccl::kSum, comm, queue_.stream());
    });
  }

  void join_columns(const Rows& part, std::span<const int> edges, const Rows& whole) override {
    if (whole.count == 0) return;
    const auto part_of = [&](int rank) {
      float* values = reinterpret_cast<float*>(parts_.get()) + static_cast<std::size_t>(whole.count) * edges[rank];
      return Rows{values, DType::f32, whole.count, edges[rank + 1] - edges[rank]};
    };
    link_.call([&](Nccl::Comm* comm) {
      Nccl::Status outcome = Nccl::kSuccess;
      for (int root = 0; root < ranks_; ++root) {
        note(outcome, nccl_.broadcast(part.data, part_of(root).data, values_in(part_of(root)), Nccl::kFloat32, root,
                                      comm, queue_.stream()));
      }
      return outcome;
    });
    for (int rank = 0; rank < ranks_; ++rank) queue_.copy_columns(part_of(rank), edges[rank], whole);
  }

  void pass_on(const Rows& sent, const Rows& received) override {
    link_.call([&](Nccl::Comm* comm) {
      Nccl::Status outcome = Nccl::kSuccess;
      if (sent.count > 0)
        note(outcome,
             nccl_.send(sent.data, values_in(sent), Nccl::kFloat32, (rank_ + 1) % ranks_, comm, queue_.stream()));
      if (received.count > 0) {
        note(outcome, nccl_.receive(received.data, values_in(received), Nccl::kFloat32, (rank_ + ranks_ - 1) % ranks_,
                                    comm, queue_.stream()));
      }
      return outcome;
    });
  }

  void abort(const std::string& reason) override {
    for (const auto& link : *links_) {
      link->queue().fail(reason);
      link->cut(reason);
    }
  }

  /// Connects, and sums known values both directly and by replay. Returns why steps cannot be replayed, if they cannot.
  std::string start(const Nccl::Id& id) {
    link_.connect(id, rank_, ranks_);
    probe_ = allocate_on_card(kProbeValues * sizeof(float));
    probe_staging_ = allocate_pinned(kProbeValues * sizeof(float));
    const Rows probe{probe_.get(), DType::f32, 1, kProbeValues};
    const auto sum_directly = [&] { all_reduce(probe); };
    const auto expect_sum = [&](const std::function<void()>& sum) {
      if (probe_sum(static_cast<float>(rank_ + 1), sum) == static_cast<float>(ranks_ * (ranks_ + 1)) / 2) return;
      throw DeviceError("NCCL added test values wrongly, so the cards' link corrupts data. Try NCCL_P2P_DISABLE=1.");
    };
    expect_sum(sum_directly);

    // Every rank must know that all could record before any replays.
    std::string obstacle;
    constexpr std::uint64_t kProbeKey = std::numeric_limits<std::uint64_t>::max();
    try {
      queue_.record_once(kProbeKey, sum_directly);
    } catch (const DeviceError& error) {
      obstacle = error.what();
    }
    replayable_ = probe_sum(obstacle.empty() ? 0 : 1, sum_directly) == 0;
    if (replayable_) expect_sum([&] { queue_.replay(kProbeKey, sum_directly); });
    queue_.drain();
    return replayable_ ? "" : concat("Steps that use NCCL cannot be recorded here, so decoding is slower. ", obstacle);
  }

 private:
  static constexpr int kProbeValues = 4096;

  static std::size_t parts_bytes(const CommunicatorLimits& limits) {
    return sizeof(float) * limits.joined_rows * limits.joined_width;
  }

  /// What `sum` makes of a row of `value`, or NaN if the results differ among themselves.
  float probe_sum(float value, const std::function<void()>& sum) {
    const std::span staged(reinterpret_cast<float*>(probe_staging_.get()), kProbeValues);
    std::ranges::fill(staged, value);
    queue_.copy(probe_.get(), staged.data(), staged.size_bytes());
    sum();
    queue_.copy(staged.data(), probe_.get(), staged.size_bytes());
    link_.finish_work();
    return std::ranges::count(staged, staged[0]) == kProbeValues ? staged[0] : std::numeric_limits<float>::quiet_NaN();
  }

  Buffer parts_;
  Buffer probe_;
  Buffer probe_staging_;
  std::shared_ptr<Links> links_;
  NcclLink& link_;
  const Nccl& nccl_;
  CardQueue& queue_;
  int rank_;
  int ranks_;
  bool replayable_ = false;
};

Nccl::Id agree_on_id(const Nccl& nccl, const World& world) {
  Nccl::Id id{};
  if (const Nccl::Status status = world.first_rank == 0 ? nccl.get_id(&id) : Nccl::kSuccess; status != Nccl::kSuccess) {
    throw DeviceError(concat("NCCL could not start: ", nccl.explain(status), ". NCCL_DEBUG=INFO shows more."));
  }
  if (!world.share) return id;
  const std::string shared = world.share(std::string(id.bytes.begin(), id.bytes.end()));
  if (shared.size() != id.bytes.size()) {
    throw DeviceError(concat("Node 0 sent an NCCL id of ", shared.size(), " bytes, not ", id.bytes.size(),
                             ". Run the same release on every node."));
  }
  std::ranges::copy(shared, id.bytes.begin());
  return id;
}

}  // namespace

Communicators join_by_nccl(std::span<CardQueue* const> queues, const World& world,
                           const std::vector<std::string>& library_folders) {
  const auto nccl = std::make_shared<const Nccl>(library_folders);
  queues.front()->select();
  const Nccl::Id id = agree_on_id(*nccl, world);
  const auto links = std::make_shared<Links>();
  const auto peers = std::make_shared<Meeting>(std::ssize(queues));
  for (CardQueue* queue : queues) links->push_back(std::make_unique<NcclLink>(nccl, *queue, peers));

  Communicators joined;
  std::vector<std::future<std::string>> starts;
  for (const auto& link : *links) {
    auto rank = std::make_unique<NcclCommunicator>(links, *link, world.first_rank + std::ssize(starts), world.ranks);
    starts.push_back(std::async(std::launch::async, [&id, &links, &starting = *rank] {
      try {
        return starting.start(id);
      } catch (const std::exception& error) {
        // The queues stay usable, for the fallback.
        for (const auto& each : *links) each->cut(error.what());
        throw;
      }
    }));
    joined.ranks.push_back(std::move(rank));
  }
  for (std::future<std::string>& start : starts) {
    if (std::string warning = start.get(); joined.warning.empty()) joined.warning = std::move(warning);
  }
  return joined;
}

}  // namespace tailrace::cuda
