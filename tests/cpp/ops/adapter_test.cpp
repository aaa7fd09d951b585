#include <algorithm>
#include <cmath>
#include <numeric>

#include "device/adapters.h"
#include "ops/rig.h"
#include "ops/stored.h"

namespace tailrace::ops {
namespace {

enum class Use : std::uint8_t { written, gated, added };

struct Case {
  Use use;
  int inputs;
  std::vector<int> part_outputs;
  /// One for each adapter. Each of its later parts has a rank one lower, and the third adapter lacks the first part.
  std::vector<int> ranks;
  int rows;
  /// The product takes the stored inputs from here on.
  int first_input = 0;

  int outputs() const { return std::accumulate(part_outputs.begin(), part_outputs.end(), 0); }
};

/// A product's adapters on a device, and the same in plain numbers.
class Trial {
 public:
  Trial(Rig& rig, const Case& shape, DType compute_type)
      : rig_(rig),
        shape_(shape),
        compute_type_(compute_type),
        type_(rig.device().activation_type(compute_type)),
        ops_(rig.device().create_adapter_ops()) {
    LoraParts parts;
    int first_column = 0;
    for (const int outputs : shape.part_outputs) {
      const auto part = static_cast<int>(parts.size());
      parts.push_back({outputs, std::vector<LoraTerm>(shape.ranks.size())});
      for (int adapter = 0; adapter < std::ssize(shape.ranks); ++adapter) {
        const int rank = adapter == 2 && part == 0 ? 0 : shape.ranks[adapter] - part;
        if (rank > 0) parts.back().terms[adapter] = add_term(adapter, rank, first_column, outputs);
      }
      first_column += outputs;
    }
    const auto loader = rig.device().create_loader();
    // A second product shows that each finds its own weights.
    ops_->add_product({parts.back()}, compute_type, *loader);
    product_ = ops_->add_product(parts, compute_type, *loader);
    loader->load(nullptr);
    Needs limits = small_limits(shape.rows, compute_type);
    ops_->list_matrices(shape.rows, limits.matrices);
    rig.device().reserve(limits);
    ops_->reserve(shape.rows);
  }

  Table random_rows(int width) { return exact_in_every_type(random_.table(shape_.rows, width, 1)); }

  /// Any of the adapters, or none.
  std::vector<BatchRow> random_batch() {
    std::vector<BatchRow> rows(shape_.rows);
    for (BatchRow& row : rows) row.adapter = random_.below(static_cast<int>(shape_.ranks.size()) + 2) - 1;
    rows.front().adapter = kFirstLora;
    return rows;
  }

  /// One result for each batch, all from one recording if `replayed`. Only added terms start from `old`.
  std::vector<Table> run(const Table& input, const Table& old, const std::vector<std::vector<BatchRow>>& batches,
                         bool replayed = false) {
    const int width = shape_.outputs() / (shape_.use == Use::gated ? 2 : 1);
    const Tensor given = rig_.input(input, type_);
    const Tensor rows = rig_.input(batches.front());
    const Tensor first = rig_.output(input.rows, width, shape_.use == Use::added ? DType::f32 : type_);
    const Tensor second = rig_.output(input.rows, width, type_);
    const auto enqueue = [&] {
      ops_->plan(rows.as<BatchRow>(), input.rows);
      if (shape_.use == Use::added) {
        ops_->add_terms(product_, given.rows, first.rows);
      } else {
        ops_->write_terms(product_, given.rows, first.rows, shape_.use == Use::gated ? second.rows : Rows{});
      }
    };
    std::vector<Table> results;
    for (const std::vector<BatchRow>& batch : batches) {
      rig_.write(rows, batch);
      if (shape_.use == Use::added) rig_.write(first, old.values);
      replayed ? rig_.device().run_graph(1, enqueue) : enqueue();
      const std::array halves = {rig_.read(first), rig_.read(second)};
      Table& result = results.emplace_back(input.rows, shape_.outputs());
      for (int row = 0; row < result.rows; ++row) {
        for (int at = 0; at < result.width; ++at) result.at(row, at) = halves[at / width].at(row, at % width);
      }
    }
    return results;
  }

  testing::AssertionResult is_right(const Table& got, const Table& input, const Table& old,
                                    const std::vector<BatchRow>& batch) const {
    Table wanted = shape_.use == Use::added ? old : Table(got.rows, got.width);
    Table tolerances(got.rows, got.width);
    for (const Term& term : terms_) {
      for (int row = 0; row < got.rows; ++row) {
        if (batch[row].adapter == kFirstLora + term.adapter) expect_term(term, input, row, wanted, tolerances);
      }
    }
    return matches(got, wanted, tolerances);
  }

 private:
  struct Term {
    int adapter;
    int first_column;
    float scale;
    Table reduce;
    Table expand;
  };

  LoraTerm add_term(int adapter, int rank, int first_column, int outputs) {
    const int stored_inputs = shape_.first_input + shape_.inputs;
    const Term& term = terms_.emplace_back(Term{adapter, first_column, random_.uniform(0.1F, 2),
                                                exact_in_every_type(random_.table(rank, stored_inputs, 1)),
                                                exact_in_every_type(random_.table(outputs, rank, 1))});
    const auto stored = [&](const Table& weights) {
      const auto matrix = std::make_shared<StoredMatrix>();
      matrix->outputs = weights.rows;
      matrix->inputs = weights.width;
      matrix->weight = store(weights, random_.pick({DType::f32, DType::f16, DType::bf16}));
      return MatrixSlice{matrix, 0, weights.rows};
    };
    return {{.slices = {stored(term.reduce)}, .first_input = shape_.first_input, .input_count = shape_.inputs},
            {.slices = {stored(term.expand)}},
            term.scale};
  }

  /// The reduced row may be rounded to the compute type, and the result is rounded to its own.
  void expect_term(const Term& term, const Table& input, int row, Table& wanted, Table& tolerances) const {
    std::vector<double> reduced(term.reduce.rows);
    for (int rank = 0; rank < term.reduce.rows; ++rank) {
      for (int at = 0; at < input.width; ++at) {
        reduced[rank] += double{term.reduce.at(rank, shape_.first_input + at)} * input.at(row, at);
      }
    }
    for (int output = 0; output < term.expand.rows; ++output) {
      double sum = 0;
      double magnitude = 1;
      for (int rank = 0; rank < term.expand.width; ++rank) {
        sum += term.expand.at(output, rank) * reduced[rank];
        magnitude += std::abs(term.expand.at(output, rank) * reduced[rank]);
      }
      wanted.at(row, term.first_column + output) += static_cast<float>(term.scale * sum);
      tolerances.at(row, term.first_column + output) =
          static_cast<float>(2 * term.scale * magnitude * rounding_error(compute_type_));
    }
  }

  Rig& rig_;
  Case shape_;
  DType compute_type_;
  DType type_;
  Random random_{7};
  std::shared_ptr<AdapterOps> ops_;
  std::vector<Term> terms_;
  int product_ = 0;
};

const std::vector<Case>& cases() {
  static const std::vector<Case> all = {
      {Use::written, 8, {8}, {1}, 1},
      {Use::written, 1096, {1064, 72, 40}, {16, 3, 8, 0}, 19},
      {Use::written, 200, {296, 24, 24}, {32, 5, 17}, 70, 64},
      {Use::written, 136, {264}, {150, 2, 9, 48}, 37},
      {Use::gated, 264, {1048, 1048}, {16, 16, 4}, 16},
      {Use::gated, 72, {2 * 280}, {24, 7}, 450},
      {Use::added, 17416, {40}, {16, 12}, 9},
      {Use::added, 2056, {520}, {72, 1, 1, 33}, 41, 32},
      {Use::added, 64, {72}, std::vector<int>(40, 4), 1100},
  };
  return all;
}

TAILRACE_OP_SUITE(Adapters);

TEST_P(Adapters, GiveEachRowItsOwnTermsWhenReplayed) {
  for (const DType compute_type : rig().compute_types()) {
    for (const Case& shape : cases()) {
      Trial trial(rig(), shape, compute_type);
      const Table input = trial.random_rows(shape.inputs);
      const Table old = trial.random_rows(shape.outputs());
      const std::vector<std::vector<BatchRow>> batches = {trial.random_batch(),
                                                          std::vector<BatchRow>(shape.rows, {.adapter = kFirstLora}),
                                                          std::vector<BatchRow>(shape.rows), trial.random_batch()};
      const std::vector<Table> results = trial.run(input, old, batches, true);
      for (std::size_t index = 0; index < batches.size(); ++index) {
        EXPECT_TRUE(trial.is_right(results[index], input, old, batches[index]))
            << name_of(compute_type) << ", " << shape.inputs << " inputs, batch " << index;
      }
    }
  }
}

TEST_P(Adapters, KeepARowsBitsInAnyCompany) {
  for (const Case& shape : cases()) {
    Trial trial(rig(), shape, DType::f16);
    Table input = trial.random_rows(shape.inputs);
    const Table old = trial.random_rows(shape.outputs());
    const std::vector<BatchRow> batch = trial.random_batch();
    // A row that has overflowed spoils no other.
    if (shape.rows > 1) input.at(1, 0) = NAN;
    const Table together = trial.run(input, old, {batch}).front();
    for (int row = 0; row < shape.rows; row += std::max(2, shape.rows / 8 * 2)) {
      const Table alone = trial.run(input.slice(row, 1), old.slice(row, 1), {{batch[row]}}).front();
      EXPECT_TRUE(equals(alone, together.slice(row, 1))) << shape.inputs << " inputs, row " << row;
    }
  }
}

}  // namespace
}  // namespace tailrace::ops
