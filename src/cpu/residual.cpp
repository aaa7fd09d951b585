#include "cpu/residual.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>

#include "cpu/rope.h"

namespace tailrace::cpu {
namespace {

/// A row under an RMSNorm, or as it is.
class NormedRow {
 public:
  NormedRow(const float* values, int width, const Norm* norm)
      : values_(values),
        weights_(norm != nullptr ? values_of(*norm->weight) : nullptr),
        scale_(norm != nullptr ? inverse_rms(values, width, norm->epsilon) : 1) {}

  float operator[](int index) const {
    return weights_ != nullptr ? values_[index] * scale_ * weights_[index] : values_[index];
  }

 private:
  const float* values_;
  const float* weights_;
  float scale_;
};

/// Several times as fast as std::tanh, and within 2e-7 of it.
float quick_tanh(float x) { return 1 - 2 / (1 + std::exp(2 * x)); }

}  // namespace

void HostResidualOps::add_normed(const Rows& term, const NormedSum& how, const Rows& sum) {
  const int width = term.width;
  pool_.for_each(term.count, [&](int row, int /*thread*/) {
    std::array<float, kWidestNormedSum> values;  // NOLINT(cppcoreguidelines-pro-type-member-init)
    const float* own = row_of(term, row);
    if (how.other.count > 0) {
      const NormedRow first(own, width, how.term_norm);
      const NormedRow second(row_of(how.other, row), width, how.other_norm);
      for (int i = 0; i < width; ++i) values[i] = first[i] + second[i];
      own = values.data();
    }
    const NormedRow normed(own, width, how.norm);
    const float* base = how.base.count > 0 ? row_of(how.base, row) : nullptr;
    const float factor = how.text_rows != nullptr && how.text_rows[row].embedding_row >= 0 ? 1 : how.factor;
    for (int i = 0; i < width; ++i)
      values[i] = ((base != nullptr ? base[i] * how.base_factor : 0) + normed[i]) * factor;
    for (const Rows& rows : {sum, how.copies[0], how.copies[1]}) {
      if (rows.count > 0) std::copy_n(values.data(), width, row_of(rows, row));
    }
  });
}

void HostResidualOps::cap_logits(const Rows& logits, float cap) {
  constexpr int kTaskColumns = 16384;
  const int parts = ceil_div(logits.width, kTaskColumns);
  pool_.for_each(logits.count * parts, [&](int task, int /*thread*/) {
    float* row = row_of(logits, task / parts);
    const int first = task % parts * kTaskColumns;
    for (int i = first; i < std::min(first + kTaskColumns, logits.width); ++i) {
      if (std::abs(row[i]) < std::numeric_limits<float>::max()) row[i] = cap * quick_tanh(row[i] / cap);
    }
  });
}

void HostResidualOps::copy_columns(const Rows& from, int from_column, const Rows& to, int to_column, int columns) {
  for (int row = 0; row < from.count; ++row) {
    std::copy_n(row_of(from, row) + from_column, columns, row_of(to, row) + to_column);
  }
}

void HostResidualOps::gate_columns(const Rows& gates, const Rows& table, int first_column, const Rows& output) {
  const float slope = std::sqrt(2 / std::numbers::pi_v<float>);
  pool_.for_each(gates.count, [&](int row, int /*thread*/) {
    for (int i = 0; i < gates.width; ++i) {
      const float x = row_of(gates, row)[i];
      const float gate = x / 2 * (1 + quick_tanh(slope * (x + 0.044715F * x * x * x)));
      row_of(output, row)[i] = gate * row_of(table, row)[first_column + i];
    }
  });
}

void HostResidualOps::replace_embedding_rows(const Batch& batch, int token, BatchRow* rows) {
  std::transform(batch.rows, batch.rows + batch.row_count, rows, [token](BatchRow row) {
    if (row.embedding_row >= 0) row.token = token;
    row.embedding_row = -1;
    return row;
  });
}

void HostResidualOps::grow_queries(const Rows& qkv, int columns, const BatchRow* rows, const QueryGrowth& growth) {
  for (int row = 0; row < qkv.count; ++row) {
    const int periods = rows[row].position / growth.period;
    if (periods == 0) continue;
    const float factor = 1 + growth.rate * std::log1p(static_cast<float>(periods));
    float* values = row_of(qkv, row);
    for (int i = 0; i < columns; ++i) values[i] *= factor;
  }
}

void HostResidualOps::find_mean_squares(const Rows& qkv, const JointNorms& norms, const Rows& mean_squares) {
  pool_.for_each(qkv.count, [&](int row, int /*thread*/) {
    const auto share_of_mean = [&](int first, int columns, int all_columns) {
      const float* values = row_of(qkv, row) + first;
      double squares = 0;
      for (int i = 0; i < columns; ++i) squares += static_cast<double>(values[i]) * values[i];
      return static_cast<float>(squares / all_columns);
    };
    float* means = row_of(mean_squares, row);
    std::fill_n(means, kMeanSquaresWidth, 0.0F);
    means[0] = share_of_mean(0, norms.query_columns, norms.all_query_columns);
    if (norms.counts_keys) means[1] = share_of_mean(norms.query_columns, norms.key_columns, norms.all_key_columns);
  });
}

void HostResidualOps::apply_joint_norms(const Rows& qkv, const JointNorms& norms, const Rows& mean_squares) {
  pool_.for_each(qkv.count, [&](int row, int /*thread*/) {
    const auto apply = [&](int first, int columns, const Norm& norm, float mean_square) {
      float* values = row_of(qkv, row) + first;
      const float* weights = values_of(*norm.weight);
      const float scale = 1 / std::sqrt(mean_square + norm.epsilon);
      for (int i = 0; i < columns; ++i) values[i] = values[i] * scale * weights[i];
    };
    apply(0, norms.query_columns, *norms.query, row_of(mean_squares, row)[0]);
    apply(norms.query_columns, norms.key_columns, *norms.key, row_of(mean_squares, row)[1]);
  });
}

}  // namespace tailrace::cpu
