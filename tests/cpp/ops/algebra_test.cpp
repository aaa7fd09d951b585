#include <algorithm>
#include <cmath>
#include <numeric>

#include "ops/rig.h"
#include "quantize/cholesky.h"
#include "quantize/rounding.h"

namespace tailrace::ops {
namespace {

TAILRACE_OP_SUITE(Algebra);

OwnedPanel upload(Workbench& bench, const Table& table) {
  OwnedPanel panel = bench.panel(table.rows, table.width);
  bench.write(table.values, panel);
  return panel;
}

Table read(Workbench& bench, const Panel& panel) {
  Table table(panel.rows, panel.columns);
  table.values = bench.read(panel);
  return table;
}

/// transpose(left) * right, summed in double precision.
Table product_of(const Table& left, const Table& right) {
  Table sums(left.width, right.width);
  for (int row = 0; row < sums.rows; ++row) {
    for (int column = 0; column < sums.width; ++column) {
      double sum = 0;
      for (int step = 0; step < left.rows; ++step) sum += double{left.at(step, row)} * right.at(step, column);
      sums.at(row, column) = static_cast<float>(sum);
    }
  }
  return sums;
}

testing::AssertionResult within(const Table& got, const Table& wanted, float tolerance) {
  return matches(got, wanted, Table(wanted.rows, wanted.width, tolerance));
}

TEST_P(Algebra, AddsAProductToItsOwnPartOfAPanel) {
  Workbench bench(rig().device(), {});
  Random random(1);
  for (const auto& [depth, rows, columns] : {std::array{1, 1, 1}, {17, 129, 65}, {130, 7, 200}, {33, 197, 259}}) {
    const Table left = random.table(depth, rows, 1);
    const Table right = random.table(depth, columns, 1);
    Table wanted = random.table(rows + 2, columns + 3, 1);
    const OwnedPanel sums = upload(bench, wanted);
    bench.add_gemm({upload(bench, left), upload(bench, right), sums.row_span(1, rows).column_span(1, columns), -2});
    const Table product = product_of(left, right);
    for (int row = 0; row < rows; ++row) {
      for (int column = 0; column < columns; ++column) wanted.at(row + 1, column + 1) -= 2 * product.at(row, column);
    }
    EXPECT_TRUE(within(read(bench, sums), wanted, 1e-4F)) << depth << " x " << rows << " x " << columns;
  }
}

TEST_P(Algebra, SolvesWithTheDampedMomentsOfTooFewTokens) {
  Workbench bench(rig().device(), {});
  Random random(2);
  constexpr float kDamping = 3;
  for (const int size : {32, 128, 290}) {
    const Table inputs = random.table(100, size, 1);
    Table moments = product_of(inputs, inputs);
    const Statistics statistics(bench, size);
    statistics.add(bench, upload(bench, inputs));
    bench.run(Mirror{statistics.moments});
    EXPECT_TRUE(within(read(bench, statistics.moments), moments, 1e-4F));

    for (int index = 0; index < size; ++index) moments.at(index, index) += kDamping;
    const Table wanted = random.table(size, 37, 1);
    const OwnedPanel values = upload(bench, product_of(moments, wanted));
    factor_damped(bench, statistics.moments, kDamping);
    solve(bench, statistics.moments, values);
    EXPECT_TRUE(within(read(bench, values), wanted, 1e-3F)) << size;
  }
}

TEST_P(Algebra, ReadsRowsOfEveryType) {
  Workbench bench(rig().device(), {});
  Random random(3);
  const Table values = exact_in_every_type(random.table(35, 136, 4));
  const Table less = random.table(35, 136, 1);
  Table transposed(136, 35);
  Table weighed(35, 136);
  for (int row = 0; row < 35; ++row) {
    const double square = std::inner_product(&less.at(row, 0), &less.at(row, 0) + 136, &less.at(row, 0), 0.0) / 136;
    for (int column = 0; column < 136; ++column) {
      transposed.at(column, row) = values.at(row, column);
      weighed.at(row, column) = (values.at(row, column) - less.at(row, column)) / std::sqrt(square + 0.25);
    }
  }
  for (const DType type : {DType::f32, DType::f16, DType::bf16}) {
    const Tensor rows = rig().input(values, type);
    const OwnedPanel turned = bench.panel(136, 35);
    const OwnedPanel result = upload(bench, less);
    const auto weights = bench.array<float>(35);
    bench.run(Transpose{rows.rows, turned});
    bench.run(InverseRms{result, 0.25F, weights.data()});
    bench.run(WeighRows{rows.rows, result, weights.data(), result});
    EXPECT_TRUE(equals(read(bench, turned), transposed));
    EXPECT_TRUE(within(read(bench, result), weighed, 1e-5F));
  }
}

TEST_P(Algebra, PacksLevelsInThePublishedOrders) {
  Workbench bench(rig().device(), {});
  Table levels(8, 8);
  for (int index = 0; index < 64; ++index) levels.values[index] = static_cast<float>((index >> 3) + index % 8);
  const OwnedPanel panel = upload(bench, levels);
  const auto words = bench.array<std::uint32_t>(8);
  for (const bool along_rows : {false, true}) {
    bench.run(PackLevels{panel, along_rows, words.data()});
    const std::vector<std::uint32_t> got = bench.download(words.data(), 8);
    for (unsigned index = 0; index < 8; ++index) {
      EXPECT_EQ(got[index], (along_rows ? 0x76543210U : 0x75316420U) + 0x11111111U * index);
    }
  }
}

/// A linear whose inputs are correlated, a few of them large and a few dead, and have drifted from the original's.
struct Problem {
  static constexpr int kInputs = 288;
  static constexpr int kOutputs = 40;

  Problem() {
    Random random(4);
    weights = random.table(kInputs, kOutputs, 0.1F);
    original = product_of(random.table(24, 600, 1), random.table(24, kInputs, 1));
    for (int token = 0; token < original.rows; ++token) {
      for (int input = 0; input < kInputs; ++input) {
        original.at(token, input) += random.uniform(-1, 1);
        original.at(token, input) *= input % 50 == 7 ? 30 : input % 90 == 1 ? 0 : 1;
      }
    }
  }

  /// Quantises for inputs that are `drift` times the original's, and returns the weights that the levels stand for.
  Table quantize(Device& device, const GroupShape& group, float drift) const {
    Workbench bench(device, {});
    Table inputs = original;
    for (float& value : inputs.values) value *= drift;
    Table pull = product_of(product_of(original, inputs), weights);
    for (float& value : pull.values) value *= 1 - drift;
    Statistics statistics(bench, kInputs);
    statistics.add(bench, upload(bench, inputs));
    statistics.pull = upload(bench, pull);

    const OwnedPanel panel = upload(bench, weights);
    const std::vector<float> factors = search_factors(bench, panel, statistics, group, {});
    const Grids grids = round_weights(bench, panel, statistics, group, factors);
    const Table scales = read(bench, grids.scales);
    const Table zeros = read(bench, grids.zeros);
    Table result = read(bench, panel);
    const auto is_level = [](float value) { return value >= 0 && value <= 15 && value == std::round(value); };
    EXPECT_TRUE(std::ranges::all_of(result.values, is_level) && std::ranges::all_of(zeros.values, is_level));
    EXPECT_EQ(equals(zeros, Table(zeros.rows, zeros.width, 8)), group.symmetric);
    for (int input = 0; input < kInputs; ++input) {
      for (int output = 0; output < kOutputs; ++output) {
        float& value = result.at(input, output);
        value = (value - zeros.at(input / group.size, output)) * scales.at(input / group.size, output) / factors[input];
      }
    }
    return result;
  }

  Table plainly_rounded(int group_size) const {
    Table result = weights;
    // The weights are uniform, so every group has about their whole range.
    const float step = 0.2F * (group_size - 1) / (group_size + 1) / 15;
    for (float& value : result.values) value = std::round(value / step) * step;
    return result;
  }

  /// The outputs' squared error, as a share of their squares.
  double loss(Table errors, float drift = 1) const {
    for (std::size_t index = 0; index < errors.values.size(); ++index) {
      errors.values[index] = drift * errors.values[index] - weights.values[index];
    }
    const Table moments = product_of(original, original);
    const auto energy = [&](const Table& table) {
      return std::inner_product(table.values.begin(), table.values.end(), product_of(moments, table).values.begin(),
                                0.0);
    };
    return energy(errors) / energy(weights);
  }

  Table weights;
  Table original;
};

TEST_P(Algebra, RoundsAsWellAsThePlainPathAndFarBetterThanPlainRounding) {
  const Problem problem;
  for (const GroupShape group : {GroupShape{32, false}, {96, true}}) {
    const double loss = problem.loss(problem.quantize(rig().device(), group, 1));
    EXPECT_LT(loss, 0.05 * problem.loss(problem.plainly_rounded(group.size)));
    EXPECT_NEAR(loss / problem.loss(problem.quantize(oracle().device(), group, 1)), 1, 0.05);
  }
}

TEST_P(Algebra, MakesUpForHalfOfTheErrorUpstream) {
  const Problem problem;
  // Uncorrected, the outputs would be a fifth too small.
  EXPECT_NEAR(std::sqrt(problem.loss(problem.quantize(rig().device(), {32, false}, 0.8F), 0.8F)), 0.1, 0.005);
}

TEST_P(Algebra, RoundsWithoutAnyStatistics) {
  const Problem problem;
  const Table rounded = problem.quantize(rig().device(), {32, false}, 0);
  // A clipped weight may be more than a step off.
  EXPECT_TRUE(within(rounded, problem.weights, 1.5F * 0.2F / 15));
}

}  // namespace
}  // namespace tailrace::ops
