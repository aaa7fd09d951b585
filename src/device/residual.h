// The ops of models that norm each sublayer's output, as Gemma does.
#pragma once

#include "device/device.h"

namespace tailrace {

/// sum = (base + norm(term)) * factor.
struct NormedSum {
  /// An RMSNorm. Without a weight, the term is added as it is.
  const Norm* norm = nullptr;
  /// Empty stands for zeros.
  Rows base = {};
  float factor = 1;
  /// Empty, or rows that also receive the sum. They may be the term.
  Rows copy = {};
};

class ResidualOps {
 public:
  virtual ~ResidualOps() = default;

  /// All the rows are f32 and of one size. `sum` may be the term or the base.
  virtual void add_normed(const Rows& term, const NormedSum& how, const Rows& sum) = 0;

  /// Each of the f32 `logits` becomes cap * tanh(logit / cap), unless it is the lowest float or is not finite.
  virtual void cap_logits(const Rows& logits, float cap) = 0;

  /// Copies `columns` columns between rows of the activation type. All three figures are multiples of 8.
  virtual void copy_columns(const Rows& from, int from_column, const Rows& to, int to_column, int columns) = 0;

  /// output = gelu_tanh(gates) * as many columns of `table`, from `first_column` on. The first two are f32, and
  /// `output` has the activation type.
  virtual void gate_columns(const Rows& gates, const Rows& table, int first_column, const Rows& output) = 0;
};

}  // namespace tailrace
