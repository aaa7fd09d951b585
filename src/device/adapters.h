#pragma once

#include <cstddef>
#include <vector>

#include "device/device.h"

namespace tailrace {

/// The `BatchRow::adapter` of the first LoRA adapter. A row with a lower one has none.
inline constexpr int kFirstLora = 1;
inline constexpr int kMaxLoras = 1000;
inline constexpr int kMaxLoraRank = 1024;
/// The most linear layers that run as one product: the queries', the keys' and the values'.
inline constexpr int kMaxLoraParts = 3;

/// What one adapter adds to a linear layer's result: scale * expand * reduce * input. Both matrices are dense, with no
/// bias. Without slices it adds nothing.
struct LoraTerm {
  MatrixSource reduce;
  MatrixSource expand;
  float scale = 0;

  int rank() const { return reduce.stacked_outputs(); }
};

/// A run of a product's stacked outputs. On a card it is a multiple of 8 long.
struct LoraPart {
  int outputs = 0;
  /// One for each adapter.
  std::vector<LoraTerm> terms;
};

/// Every adapter's terms for one product, at least one of which has slices. All take the same inputs.
using LoraParts = std::vector<LoraPart>;

/// Gives each row of a step the terms of its own LoRA adapter. A row's bits never depend on the other rows.
///
/// Set-up: `add_product`, `WeightLoader::load`, `Device::reserve`, `reserve`. The rest are ops, and can be replayed.
class AdapterOps {
 public:
  virtual ~AdapterOps() = default;

  /// Hands the weights to `loader`, and returns the product's number. Every product has the same count of adapters.
  virtual int add_product(const LoraParts& parts, DType compute_type, WeightLoader& loader) = 0;
  /// Adds those that steps of so many rows give to `Device::linear`.
  virtual void list_matrices(int rows, std::vector<MatrixUse>& uses) const = 0;
  /// What `reserve` takes, with what more recorded steps will.
  virtual std::size_t workspace_bytes(int rows) const = 0;
  virtual void reserve(int rows) = 0;

  /// Once a step, before the others: sorts the rows by adapter. `rows` is device memory.
  virtual void plan(const BatchRow* rows, int count) = 0;

  // Both take all the planned rows, in the activation type. A product runs at most once for each `plan`.

  /// Writes the terms as `LinearOptions` takes them; a row that has none gets zeros. `up_addend` is empty unless the
  /// product is gated.
  virtual void write_terms(int product, const Rows& input, const Rows& addend, const Rows& up_addend) = 0;
  /// Adds the terms to the f32 `residual`.
  virtual void add_terms(int product, const Rows& input, const Rows& residual) = 0;
};

}  // namespace tailrace
