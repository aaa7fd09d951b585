#include "cluster/host_communicator.h"

#include <algorithm>
#include <cstring>

#include "base/file_watch.h"

namespace tailrace {
namespace {

std::string_view bytes_of(const Rows& rows) { return {static_cast<const char*>(rows.data), rows.bytes()}; }

Message sized(Message message, std::size_t bytes) {
  if (message.size() != bytes) reject_message(concat("rows of ", message.size(), " bytes, in place of ", bytes));
  return message;
}

void fill(const Rows& rows, std::string_view bytes) {
  std::copy(bytes.begin(), bytes.end(), static_cast<char*>(rows.data));
}

class HostCommunicator final : public Communicator {
 public:
  HostCommunicator(Cluster& cluster, int rank, int local_ranks, int first_channel)
      : cluster_(cluster), rank_(rank), local_ranks_(local_ranks), first_channel_(first_channel) {}

  int rank() const override { return rank_; }
  int ranks() const override { return cluster_.count() * local_ranks_; }
  bool fits_in_graphs() const override { return true; }

  /// Rank 0 may hold a message from every rank at once.
  std::size_t scratch_bytes(const CommunicatorLimits& limits) const override {
    return longest_message(limits) * (rank_ == 0 ? ranks() : 1);
  }

  void reserve(const CommunicatorLimits& limits) override { cluster_.allow_messages_of(longest_message(limits)); }

  void all_reduce(const Rows& rows) override {
    if (rank_ > 0) return trade(rows, rows);
    auto* sums = static_cast<float*>(rows.data);
    for (int rank = 1; rank < ranks(); ++rank) {
      const Message terms = collect(rank, rows.bytes());
      for (std::size_t index = 0; index < terms.size() / sizeof(float); ++index) {
        float term = 0;
        std::memcpy(&term, &terms[index * sizeof(float)], sizeof term);
        sums[index] += term;
      }
    }
    for (int rank = 1; rank < ranks(); ++rank) reply(rank, bytes_of(rows));
  }

  void join_columns(const Rows& part, std::span<const int> edges, const Rows& whole) override {
    if (rank_ > 0) {
      // Node 0 draws a token as soon as it has these, and cannot see this machine's files.
      files_->check();
      return trade(part, whole);
    }
    for (int rank = 0; rank < ranks(); ++rank) {
      const std::size_t row_bytes = (edges[rank + 1] - edges[rank]) * sizeof(float);
      const Message columns = rank == 0 ? Message(bytes_of(part)) : collect(rank, row_bytes * whole.count);
      for (int row = 0; row < whole.count; ++row) {
        std::memcpy(static_cast<float*>(whole.slice(row, 1).data) + edges[rank], &columns[row * row_bytes], row_bytes);
      }
    }
    for (int rank = 1; rank < ranks(); ++rank) reply(rank, bytes_of(whole));
  }

  void pass_on(const Rows& sent, const Rows& received) override {
    if (rank_ > 0) return trade(sent, received);
    Message passing(bytes_of(sent));
    for (int rank = 1; rank < ranks(); ++rank) {
      reply(rank, passing);
      passing = cluster_.receive(node_of(rank), upward(rank));
    }
    fill(received, sized(std::move(passing), received.bytes()));
  }

  void abort(const std::string& reason) override { cluster_.fail(reason); }

 private:
  static std::size_t longest_message(const CommunicatorLimits& limits) {
    return sizeof(float) * std::max({static_cast<std::size_t>(limits.rows) * limits.width, limits.passed_values,
                                     static_cast<std::size_t>(limits.joined_rows) * limits.joined_width});
  }

  int node_of(int rank) const { return rank / local_ranks_; }
  int upward(int rank) const { return first_channel_ + host_channels(rank % local_ranks_); }
  int downward(int rank) const { return upward(rank) + 1; }

  /// All that a rank above 0 does in any call.
  void trade(const Rows& given, const Rows& taken) {
    cluster_.send(0, upward(rank_), bytes_of(given));
    fill(taken, sized(cluster_.receive(0, downward(rank_)), taken.bytes()));
  }

  Message collect(int rank, std::size_t bytes) { return sized(cluster_.receive(node_of(rank), upward(rank)), bytes); }
  void reply(int rank, std::string_view bytes) { cluster_.send(node_of(rank), downward(rank), bytes); }

  Cluster& cluster_;
  int rank_;
  int local_ranks_;
  int first_channel_;
  std::shared_ptr<FileWatch> files_ = FileWatch::current();
};

}  // namespace

Communicators create_host_communicators(Cluster& cluster, int local_ranks, int first_channel) {
  Communicators communicators;
  for (int local = 0; local < local_ranks; ++local) {
    communicators.ranks.push_back(
        std::make_unique<HostCommunicator>(cluster, cluster.rank() * local_ranks + local, local_ranks, first_channel));
  }
  return communicators;
}

}  // namespace tailrace
