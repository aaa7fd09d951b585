// The edges of what the vector paths do to save time: rows in 8 bits, and the shortlisted head.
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
  StepLimits limits = small_limits(input.rows, DType::f16);
  limits.matrices = {{&matrix, input.rows}};
  rig.device().reserve(limits);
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

constexpr int kHeadOutputs = 8203;
constexpr float kLeftOut = std::numeric_limits<float>::lowest();

std::shared_ptr<const Matrix> load_head(Rig& rig, const Table& weights, DType type) {
  auto stored = std::make_shared<StoredMatrix>();
  stored->outputs = weights.rows;
  stored->inputs = weights.width;
  stored->weight = store(weights, type);
  return rig.load({.slices = {{stored, 0, weights.rows}}, .shortlisted = true}, type);
}

TEST_P(CpuShortcuts, AShortlistHoldsTheBestLogitsBitForBit) {
  // The third and fourth read too many to be shortlisted.
  const std::vector<SampleRow> samples{
      {.reads_best = 1}, {.reads_best = 32}, {}, {.reads_best = 500}, {.reads_best = 7}};
  const auto rows = static_cast<int>(samples.size());
  for (const auto& [type, width] : {std::pair{DType::f16, 96}, {DType::bf16, 128}}) {
    Random random(width);
    const auto head = load_head(rig(), random.table(kHeadOutputs, width, 1), type);
    const Norm norm = rig().load_norm(TableNorm(random, width, false), type);
    const Table input = random.table(rows, width, 3);
    const Table whole = multiply(rig(), *head, input, {.norm = &norm});
    const Table got = multiply(rig(), *head, input, {.norm = &norm, .samples = samples.data()});
    for (int row = 0; row < rows; ++row) {
      SCOPED_TRACE(concat(name_of(type), ", row ", row));
      const bool is_listed = row != 2 && row != 3;
      std::vector<float> ranked = whole.slice(row, 1).values;
      std::ranges::sort(ranked, std::greater());
      int kept = 0;
      for (int token = 0; token < kHeadOutputs; ++token) {
        if (got.at(row, token) == kLeftOut && is_listed && whole.at(row, token) < ranked[samples[row].reads_best])
          continue;
        ASSERT_EQ(got.at(row, token), whole.at(row, token)) << "token " << token;
        ++kept;
      }
      EXPECT_TRUE(is_listed ? kept >= 256 && kept < 512 : kept == kHeadOutputs) << kept;
      EXPECT_TRUE(equals(multiply(rig(), *head, input.slice(row, 1), {.norm = &norm, .samples = &samples[row]}),
                         got.slice(row, 1)));
    }
  }
}

TEST_P(CpuShortcuts, AShortlistHidesNoFault) {
  const SampleRow greedy{.reads_best = 1};
  Table weights = Random(1).table(kHeadOutputs, 32, 1);
  weights.at(100, 3) = NAN;
  weights.at(kHeadOutputs - 1, 31) = -INFINITY;
  const auto head = load_head(rig(), weights, DType::f16);
  const Table got = multiply(rig(), *head, Table(1, 32, 1), {.samples = &greedy});
  EXPECT_EQ(std::ranges::count_if(got.values, is_finite), kHeadOutputs - 2);
  EXPECT_TRUE(std::ranges::none_of(multiply(rig(), *head, Table(1, 32, NAN), {.samples = &greedy}).values, is_finite));
}

}  // namespace
}  // namespace tailrace::ops
