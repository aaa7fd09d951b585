#pragma once

#include "device/batch.h"

namespace tailrace {

/// Joins the ranks that share one model. Like an op, a call only enqueues work.
class Communicator {
 public:
  virtual ~Communicator() = default;

  virtual int rank() const = 0;
  virtual int ranks() const = 0;

  /// Replaces the f32 `rows` on every rank by their sum over the ranks, taken in rank order.
  virtual void all_reduce(const Rows& rows) = 0;
};

/// The communicator of a model that one device holds whole.
class SoleRank final : public Communicator {
 public:
  int rank() const override { return 0; }
  int ranks() const override { return 1; }
  void all_reduce(const Rows& /*rows*/) override {}
};

}  // namespace tailrace
