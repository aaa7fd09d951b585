#include <algorithm>
#include <limits>

#include "base/error.h"
#include "cuda/ranks/communicators.h"
#include "cuda/ranks/nccl_link.h"
#include "cuda/ranks/terms.h"
#include "cuda/ranks/transports.h"
#include "cuda/rows/rows.h"

namespace tailrace::cuda {
namespace {

/// What NCCL takes on a GPU when it first needs another way to connect.
constexpr std::size_t kLaterConnectionBytes = std::size_t{256} << 20U;

using Links = std::vector<std::unique_ptr<NcclLink>>;

/// From so many values on, halving an all-reduce's bytes saves more on PCIe than two launches cost on NVLink.
constexpr std::size_t kValuesWorthPacking = std::size_t{1} << 18U;

std::size_t values_in(const Rows& rows) { return static_cast<std::size_t>(rows.count) * rows.width; }

int nccl_type(DType type) {
  if (type == DType::f32) return Nccl::kFloat32;
  return type == DType::f16 ? Nccl::kFloat16 : Nccl::kBfloat16;
}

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
  bool fits_in_graphs() const override { return fits_in_graphs_; }

  std::size_t scratch_bytes(const CommunicatorLimits& limits) const override {
    return carve(nullptr, limits).bytes + kLaterConnectionBytes;
  }

  void reserve(const CommunicatorLimits& limits) override {
    queue_.select();
    memory_.reset();
    memory_ = allocate_on_gpu(carve(nullptr, limits).bytes);
    scratch_ = carve(memory_.get(), limits);
  }

  void all_reduce(const Rows& rows) override {
    if (rows.count == 0) return;
    if (scratch_.shares != nullptr) {
      sum_in_rank_order(rows);
    } else {
      sum(rows);
    }
    if (packs(rows)) queue_.copy(scratch_.residual, rows.data, rows.bytes());
  }

  void add_terms(const Rows& rows) override {
    if (!packs(rows)) return all_reduce(rows);
    const Rows residual{scratch_.residual, DType::f32, rows.count, rows.width};
    const Rows terms{scratch_.terms, scratch_.term_type, rows.count, rows.width};
    queue_.select();
    pack_terms(queue_.launcher(), rows, rank_ == 0 ? residual : Rows{}, terms);
    sum(terms);
    add_packed_terms(queue_.launcher(), terms, residual, rows);
  }

  void join_columns(const Rows& part, std::span<const int> edges, const Rows& whole) override {
    if (whole.count == 0) return;
    const auto part_of = [&](int rank) {
      float* values = scratch_.parts + static_cast<std::size_t>(whole.count) * edges[rank];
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
      note(outcome, send(sent, (rank_ + 1) % ranks_, comm));
      note(outcome, receive(received, (rank_ + ranks_ - 1) % ranks_, comm));
      return outcome;
    });
  }

  void abort(const std::string& reason) override {
    for (const auto& link : *links_) {
      link->queue().fail(reason);
      link->cut(reason);
    }
  }

  /// Connects, and sends known values both directly and in a CUDA graph. Returns why graphs cannot be used, if so.
  std::string start(const Nccl::Id& id, Device& device) {
    constexpr const char* kCorrupt =
        "NCCL changed test values on their way, so the GPUs' link corrupts data. Try NCCL_P2P_DISABLE=1.";
    link_.connect(id, rank_, ranks_);
    if (!carries_data(device, *this, [this] { link_.finish_work(); })) throw DeviceError(kCorrupt);
    reserve({});
    probe_ = allocate_on_gpu(kProbeValues * sizeof(float));
    probe_staging_ = allocate_pinned(kProbeValues * sizeof(float));
    const Rows probe{probe_.get(), DType::f32, 1, kProbeValues};
    const auto sum_directly = [&] { sum(probe); };

    // Every rank must know that all could capture the graph before any launches it.
    std::string obstacle;
    constexpr std::uint64_t kProbeKey = std::numeric_limits<std::uint64_t>::max();
    try {
      queue_.capture(kProbeKey, sum_directly);
    } catch (const DeviceError& error) {
      obstacle = error.what();
    }
    fits_in_graphs_ = probe_sum(obstacle.empty() ? 0 : 1, sum_directly) == 0;
    if (fits_in_graphs_ &&
        probe_sum(1, [&] { queue_.run_graph(kProbeKey, sum_directly); }) != static_cast<float>(ranks_)) {
      throw DeviceError(kCorrupt);
    }
    queue_.drain();
    return fits_in_graphs_
               ? ""
               : concat("Steps that use NCCL cannot be captured in CUDA graphs here, so decoding is slower. ",
                        obstacle);
  }

 private:
  static constexpr int kProbeValues = 4096;

  struct Scratch {
    /// The ranks' columns, before they are joined.
    float* parts = nullptr;
    /// The last sum, and the next one's terms, unless `term_type` is f32.
    float* residual = nullptr;
    std::byte* terms = nullptr;
    DType term_type = DType::f32;
    /// Each rank's share of the rows that this one adds up, or null where NCCL may add.
    float* shares = nullptr;
    std::size_t bytes = 0;
  };

  Scratch carve(std::byte* memory, const CommunicatorLimits& limits) const {
    const std::size_t width = limits.width;
    const std::size_t packed_values = limits.term_type == DType::f32 ? 0 : limits.rows * width;
    // Two terms give the same sum in either order.
    const bool adds_itself = limits.batch_invariant && ranks_ > 2;
    Arena arena(memory);
    return {.parts = arena.take<float>(static_cast<std::size_t>(limits.joined_rows) * limits.joined_width),
            .residual = arena.take<float>(packed_values),
            .terms = arena.take<std::byte>(packed_values * size_of(limits.term_type)),
            .term_type = limits.term_type,
            .shares = adds_itself ? arena.take<float>(round_up(limits.rows, ranks_) * width) : nullptr,
            .bytes = arena.bytes()};
  }

  bool packs(const Rows& rows) const {
    return scratch_.term_type != DType::f32 && values_in(rows) >= kValuesWorthPacking;
  }

  void sum(const Rows& rows) {
    link_.call([&](Nccl::Comm* comm) {
      return nccl_.all_reduce(rows.data, rows.data, values_in(rows), nccl_type(rows.type), Nccl::kSum, comm,
                              queue_.stream());
    });
  }

  /// NCCL's own order depends on the number of rows. So each rank collects some rows from all, and adds those itself.
  void sum_in_rank_order(const Rows& rows) {
    const auto rows_of = [&](int rank) {
      const int first = rows.count * rank / ranks_;
      return rows.slice(first, rows.count * (rank + 1) / ranks_ - first);
    };
    const int own_rows = rows_of(rank_).count;
    const Rows shares{scratch_.shares, DType::f32, ranks_ * own_rows, rows.width};
    const auto share_of = [&](int rank) { return shares.slice(rank * own_rows, own_rows); };
    const auto exchange = [&](const auto& sent_to, const auto& received_from) {
      link_.call([&](Nccl::Comm* comm) {
        Nccl::Status outcome = Nccl::kSuccess;
        for (int other = 0; other < ranks_; ++other) {
          note(outcome, send(sent_to(other), other, comm));
          note(outcome, receive(received_from(other), other, comm));
        }
        return outcome;
      });
    };
    exchange(rows_of, share_of);
    for (int other = 1; own_rows > 0 && other < ranks_; ++other) {
      add_rows(queue_.launcher(), share_of(other), share_of(0));
    }
    exchange([&](int /*rank*/) { return share_of(0); }, rows_of);
  }

  Nccl::Status send(const Rows& rows, int rank, Nccl::Comm* comm) {
    if (rows.count == 0) return Nccl::kSuccess;
    return nccl_.send(rows.data, values_in(rows), Nccl::kFloat32, rank, comm, queue_.stream());
  }

  Nccl::Status receive(const Rows& rows, int rank, Nccl::Comm* comm) {
    if (rows.count == 0) return Nccl::kSuccess;
    return nccl_.receive(rows.data, values_in(rows), Nccl::kFloat32, rank, comm, queue_.stream());
  }

  /// What `add_up` makes of a row of `value`, or NaN if the results differ among themselves.
  float probe_sum(float value, const std::function<void()>& add_up) {
    const std::span staged(reinterpret_cast<float*>(probe_staging_.get()), kProbeValues);
    std::ranges::fill(staged, value);
    queue_.copy(probe_.get(), staged.data(), staged.size_bytes());
    add_up();
    queue_.copy(staged.data(), probe_.get(), staged.size_bytes());
    link_.finish_work();
    return std::ranges::count(staged, staged[0]) == kProbeValues ? staged[0] : std::numeric_limits<float>::quiet_NaN();
  }

  Buffer memory_;
  Scratch scratch_;
  Buffer probe_;
  Buffer probe_staging_;
  std::shared_ptr<Links> links_;
  NcclLink& link_;
  const Nccl& nccl_;
  GpuQueue& queue_;
  int rank_;
  int ranks_;
  bool fits_in_graphs_ = false;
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

Communicators join_by_nccl(std::span<Device* const> devices, const World& world,
                           const std::vector<std::string>& library_folders) {
  const auto nccl = std::make_shared<const Nccl>(library_folders);
  queue_of(*devices.front()).select();
  const Nccl::Id id = agree_on_id(*nccl, world);
  const auto links = std::make_shared<Links>();
  const auto peers = std::make_shared<Barrier>(std::ssize(devices));
  for (Device* device : devices) links->push_back(std::make_unique<NcclLink>(nccl, queue_of(*device), peers));

  Communicators joined;
  std::vector<std::future<std::string>> starts;
  for (const auto& link : *links) {
    auto rank = std::make_unique<NcclCommunicator>(links, *link, world.first_rank + std::ssize(starts), world.ranks);
    starts.push_back(
        std::async(std::launch::async, [&id, &links, &starting = *rank, &device = *devices[starts.size()]] {
          try {
            return starting.start(id, device);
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
