#pragma once

#include <span>

#include "device/batch.h"
#include "device/weights.h"

namespace tailrace {

inline constexpr int kMaxLoras = 1000;
inline constexpr int kMaxLoraRank = 1024;
/// The most linear layers that run as one GEMM: the queries', the keys', the values' and their gates'.
inline constexpr int kMaxLoraParts = 4;

/// Gives each row of a step the terms of its own LoRA adapter. The sets are among the `Needs`.
class AdapterOps {
 public:
  virtual ~AdapterOps() = default;

  /// Once a step, before the others: sorts the rows by adapter. `rows` is device memory. `image_runs` are those among
  /// them that name the image adapter, in order; a step that has any is not run as a graph.
  virtual void plan(const BatchRow* rows, int count, std::span<const RowSpan> image_runs) = 0;

  // Both take all the planned rows, in the activation type. A set runs at most once for each `plan`. The terms of the
  // caller's adapters never depend on the other rows, and the image adapter's only as `linear`'s results do.

  /// Writes the terms as `LinearOptions` takes them; a row that has none gets zeros. `up_addend` is empty unless the
  /// matrix is gated.
  virtual void write_terms(const LoraSet& set, const Rows& input, const Rows& addend, const Rows& up_addend) = 0;
  /// Adds the terms to the f32 `residual`.
  virtual void add_terms(const LoraSet& set, const Rows& input, const Rows& residual) = 0;
};

}  // namespace tailrace
