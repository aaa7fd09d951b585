// The edges of what the vector paths do to save time: rounding rows to 8 bits.
#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>

#include "base/error.h"
#include "ops/rig.h"
#include "ops/stored.h"

namespace tailrace::ops {
namespace {

std::vector<Target> vector_targets() {
  std::vector<Target> targets = all_targets();
  std::erase_if(targets, [](const Target& target) { return !target.is_vector(); });
  return targets;
}

class CpuShortcuts : public OpTest {};
INSTANTIATE_TEST_SUITE_P(, CpuShortcuts, testing::ValuesIn(vector_targets()),
                         [](const auto& instance) { return instance.param.name(); });
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(CpuShortcuts);

Table multiply(Rig& rig, const Matrix& matrix, const Table& input, const LinearOptions& options = {}) {
  Needs needs = small_needs(input.rows, DType::f16);
  needs.matrices = {{&matrix, input.rows}};
  rig.device().reserve(needs);
  const Tensor given = rig.input(input, DType::f32);
  const Tensor output = rig.output(input.rows, matrix.outputs(), DType::f32);
  rig.device().linear(given.rows, matrix, output.rows, options);
  return rig.read(output);
}

bool is_finite(float value) { return std::isfinite(value); }

TEST_P(CpuShortcuts, RowsOfAnyMagnitudeKeepTheirPrecision) {
  constexpr int kInputs = 8192;
  const RandomMatrix stored({DType::f16, 128}, 40, kInputs, false, 1);
  const MatrixSource source{{{stored.stored(), 0, 40}}};
  Random random(1);
  Table input = exact_in_8_bits(random, 6, kInputs);
  const std::vector<float> magnitudes{0, 0x1p-50F, 0x1p60F, 1, 1, 1};
  Table tolerances(input.rows, 40);
  for (int row = 0; row < input.rows; ++row) {
    for (int i = 0; i < kInputs; ++i) input.at(row, i) *= magnitudes[row];
    std::fill_n(&tolerances.at(row, 0), 40, 1e-5F * magnitudes[row]);
  }
  // A spike in each place of a step, and on each side of a chunk's edge, leaves the rest exact.
  for (const int place : {0, 129, 258, 4095, 4096, kInputs - 1}) input.at(3, place) = place % 2 == 0 ? 100 : -100;
  // With more spikes than a chunk has room for, the last group's are rounded, and swamp its small values.
  for (int place = 0; place < 258; ++place) input.at(4, 2 * place) = 127;
  std::fill_n(&tolerances.at(4, 0), 40, 0.2F);
  // A group of zeros.
  std::fill_n(&input.at(5, 128), 128, 0.0F);
  EXPECT_TRUE(matches(multiply(rig(), *rig().load(source, DType::f16), input),
                      multiply(oracle(), *oracle().load(source, DType::f16), input), tolerances));
}

TEST_P(CpuShortcuts, ARowThatIsNotFiniteSpoilsOnlyItself) {
  const RandomMatrix stored({DType::f16, 64}, 40, 1088, false, 1);
  const auto matrix = rig().load({{{stored.stored(), 0, 40}}}, DType::f16);
  Table input = Random(1).table(3, 1088, 1);
  const Table sound = multiply(rig(), *matrix, input);
  for (const float fault : {NAN, INFINITY, -INFINITY}) {
    input.at(1, 1070) = fault;
    const Table got = multiply(rig(), *matrix, input);
    EXPECT_TRUE(std::ranges::none_of(got.slice(1, 1).values, is_finite)) << fault;
    for (const int row : {0, 2}) EXPECT_TRUE(equals(got.slice(row, 1), sound.slice(row, 1)));
  }
}

}  // namespace
}  // namespace tailrace::ops
