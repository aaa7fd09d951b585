#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "device/batch.h"

namespace tailrace {

/// The most f32 values in one call.
struct CommunicatorLimits {
  /// For `all_reduce`.
  int rows = 0;
  int width = 0;
  /// For `join_columns`: the whole rows, and the widest part.
  int joined_rows = 0;
  int joined_width = 0;
  int part_width = 0;
  /// For `pass_on`.
  std::size_t passed_values = 0;
  /// What `add_terms` may round to.
  DType term_type = DType::f32;
  /// Whether a sum's order must not depend on the number of rows.
  bool batch_invariant = false;
};

/// The collectives of tensor parallelism. Every rank makes the same calls in the same order, each from a thread of its
/// own. A call takes its place among the ops of the rank's device, and may block until the other ranks have made it.
/// All rows are f32 device memory.
class Communicator {
 public:
  virtual ~Communicator() = default;

  virtual int rank() const = 0;
  virtual int ranks() const = 0;
  /// Whether calls may be made inside `Device::run_graph`.
  virtual bool fits_in_graphs() const = 0;

  /// What `reserve` takes on this rank's device.
  virtual std::size_t scratch_bytes(const CommunicatorLimits& limits) const = 0;
  /// Comes before the calls below, and may come again. It waits for no other rank, so one thread may call it for each
  /// in turn.
  virtual void reserve(const CommunicatorLimits& limits) = 0;

  /// Replaces `rows` on every rank by their sum over the ranks. All get the same bits, and so does every run.
  virtual void all_reduce(const Rows& rows) = 0;
  /// As `all_reduce`, where rank 0's rows hold its term on top of the last sum, which had as many rows. The terms may
  /// travel as `term_type`, while that last sum stays in f32.
  virtual void add_terms(const Rows& rows) { all_reduce(rows); }
  /// Fills `whole` on every rank. Rank r's `part` becomes columns `edges[r]` to `edges[r + 1]`, of which there is at
  /// least one. `edges` is host memory, and is read before the call returns.
  virtual void join_columns(const Rows& part, std::span<const int> edges, const Rows& whole) = 0;
  /// Copies `sent` to the next rank's `received`, which is as large; the last rank's goes to rank 0.
  /// Either may have no rows, and they do not overlap.
  virtual void pass_on(const Rows& sent, const Rows& received) = 0;

  /// Makes the pending and later calls of all this process's ranks, and any fence's wait that they hold up, throw
  /// DeviceError with the first `reason` given. Any thread may call it, at any time. It does not throw.
  virtual void abort(const std::string& reason) = 0;
};

/// The communicator of a model that one device holds whole. Layers leave out the calls that would only copy.
class SoleRank final : public Communicator {
 public:
  int rank() const override { return 0; }
  int ranks() const override { return 1; }
  bool fits_in_graphs() const override { return true; }
  std::size_t scratch_bytes(const CommunicatorLimits& /*limits*/) const override { return 0; }
  void reserve(const CommunicatorLimits& /*limits*/) override {}
  void all_reduce(const Rows& /*rows*/) override {}
  void join_columns(const Rows& /*part*/, std::span<const int> /*edges*/, const Rows& /*whole*/) override {}
  void pass_on(const Rows& /*sent*/, const Rows& /*received*/) override {}
  void abort(const std::string& /*reason*/) override {}
};

/// Where a process's ranks, which are consecutive, stand among all.
struct World {
  int first_rank = 0;
  int ranks = 1;
  /// Null if one process holds every rank. Else every process calls it alike, and gets the bytes that rank 0's gave.
  std::function<std::string(const std::string& bytes)> share = nullptr;
};

/// One for each of a process's devices, which must outlive them.
struct Communicators {
  std::vector<std::unique_ptr<Communicator>> ranks;
  /// For the user, or empty.
  std::string warning{};
};

}  // namespace tailrace
