#include <algorithm>
#include <cstring>
#include <functional>
#include <utility>

#include "cpu/cpu_device.h"
#include "cpu/memory.h"
#include "device/common/barrier.h"

namespace tailrace::cpu {
namespace {

struct Board {
  explicit Board(int ranks) : barrier(ranks), posted(ranks) {}

  Barrier barrier;
  /// What each rank brings to the current call.
  std::vector<Rows> posted;
};

/// Ranks read and write each other's rows directly.
class HostCommunicator final : public Communicator {
 public:
  HostCommunicator(std::shared_ptr<Board> board, int rank) : board_(std::move(board)), rank_(rank) {}

  int rank() const override { return rank_; }
  int ranks() const override { return static_cast<int>(board_->posted.size()); }
  bool fits_in_graphs() const override { return false; }
  std::size_t scratch_bytes(const CommunicatorLimits& /*limits*/) const override { return 0; }
  void reserve(const CommunicatorLimits& /*limits*/) override {}

  void all_reduce(const Rows& rows) override {
    exchange(rows, [&](const std::vector<Rows>& posted) {
      const std::size_t values = rows.bytes() / sizeof(float);
      const std::size_t first = values * rank_ / ranks();
      const std::size_t count = values * (rank_ + 1) / ranks() - first;
      const auto share = [&](int rank) { return static_cast<float*>(posted[rank].data) + first; };
      for (int rank = 1; rank < ranks(); ++rank) {
        std::transform(share(0), share(0) + count, share(rank), share(0), std::plus());
      }
      for (int rank = 1; rank < ranks(); ++rank) std::copy_n(share(0), count, share(rank));
    });
  }

  void join_columns(const Rows& part, std::span<const int> edges, const Rows& whole) override {
    exchange(part, [&](const std::vector<Rows>& posted) {
      for (int row = 0; row < whole.count; ++row) {
        for (int rank = 0; rank < ranks(); ++rank) {
          std::copy_n(row_of(posted[rank], row), posted[rank].width, row_of(whole, row) + edges[rank]);
        }
      }
    });
  }

  void pass_on(const Rows& sent, const Rows& received) override {
    exchange(sent, [&](const std::vector<Rows>& posted) {
      const Rows& previous = posted[(rank_ + ranks() - 1) % ranks()];
      if (received.count > 0) std::memcpy(received.data, previous.data, received.bytes());
    });
  }

  void abort(const std::string& reason) override { board_->barrier.abort(reason); }

 private:
  template <typename Work>
  void exchange(const Rows& own, const Work& work) {
    // After an abort a slow rank may still be reading the last call's posts, so none may be overwritten.
    board_->barrier.throw_if_aborted();
    board_->posted[rank_] = own;
    board_->barrier.arrive();
    work(board_->posted);
    board_->barrier.arrive();
  }

  std::shared_ptr<Board> board_;
  int rank_;
};

}  // namespace

Communicators create_communicators(int ranks) {
  const auto board = std::make_shared<Board>(ranks);
  Communicators made;
  for (int rank = 0; rank < ranks; ++rank) made.ranks.push_back(std::make_unique<HostCommunicator>(board, rank));
  return made;
}

}  // namespace tailrace::cpu
