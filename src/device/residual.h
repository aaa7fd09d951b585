// The row ops that only Gemma's families, MiniMax-M2 and Ministral 3 need.
#pragma once

#include <array>

#include "device/device.h"

namespace tailrace {

inline constexpr int kWidestNormedSum = 16384;

/// sum = (base * base_factor + norm(term)) * factor. The norms are RMSNorms.
struct NormedSum {
  /// If null, the term is added as it is.
  const Norm* norm = nullptr;
  /// Empty stands for zeros.
  Rows base = {};
  float base_factor = 1;
  float factor = 1;
  /// Null, or device memory: rows that have an embedding row then take 1 for the factor.
  const BatchRow* text_rows = nullptr;
  /// If not empty, the term is first replaced by term_norm(term) + other_norm(other).
  Rows other = {};
  const Norm* term_norm = nullptr;
  const Norm* other_norm = nullptr;
  /// Each is empty, or also receives the sum.
  std::array<Rows, 2> copies = {};
};

/// One rank's part of an RMSNorm over all the query heads together, and of one over all the key heads.
struct JointNorms {
  const Norm* query = nullptr;
  const Norm* key = nullptr;
  /// The rank's, which start a row. Both are multiples of 8.
  int query_columns = 0;
  int key_columns = 0;
  /// Those of all the ranks.
  int all_query_columns = 0;
  int all_key_columns = 0;
  /// False if an earlier rank has the same keys.
  bool counts_keys = true;
};

/// The width of the f32 rows that hold the mean squares of the queries and of the keys, and then zeros.
inline constexpr int kMeanSquaresWidth = 8;

/// A query is multiplied by 1 + rate * ln(1 + floor(position / period)).
struct QueryGrowth {
  float rate = 0;
  int period = 0;
};

class ResidualOps {
 public:
  virtual ~ResidualOps() = default;

  /// All the rows are f32 and of one size, up to kWidestNormedSum wide. Any that are written may be any that are read.
  virtual void add_normed(const Rows& term, const NormedSum& how, const Rows& sum) = 0;

  /// Each of the f32 `logits` becomes cap * tanh(logit / cap), unless it is the lowest float or is not finite.
  virtual void cap_logits(const Rows& logits, float cap) = 0;

  /// Copies `columns` columns between rows of the activation type. All three figures are multiples of 8.
  virtual void copy_columns(const Rows& from, int from_column, const Rows& to, int to_column, int columns) = 0;

  /// output = gelu_tanh(gates) * as many columns of `table`, from `first_column` on. The first two are f32, and
  /// `output` has the activation type.
  virtual void gate_columns(const Rows& gates, const Rows& table, int first_column, const Rows& output) = 0;

  /// Copies the batch's rows to device memory, with `token` in place of any embedding row.
  virtual void replace_embedding_rows(const Batch& batch, int token, BatchRow* rows) = 0;

  /// For the first `columns` of `qkv`, a multiple of 8. It has the activation type, and `rows` is device memory.
  virtual void grow_queries(const Rows& qkv, int columns, const BatchRow* rows, const QueryGrowth& growth) = 0;

  /// Writes this rank's term of the `mean_squares`. `qkv` has the activation type.
  virtual void find_mean_squares(const Rows& qkv, const JointNorms& norms, const Rows& mean_squares) = 0;
  /// Norms the queries and the keys in place, given the sum of those terms.
  virtual void apply_joint_norms(const Rows& qkv, const JointNorms& norms, const Rows& mean_squares) = 0;
};

}  // namespace tailrace
