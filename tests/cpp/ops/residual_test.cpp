#include "device/residual.h"

#include <cmath>
#include <limits>

#include "ops/rig.h"

// Checked against their definitions.
namespace tailrace::ops {
namespace {

TAILRACE_OP_SUITE(Residual);

constexpr int kResidualRows = 5;

struct OwnNorm : TableNorm {
  OwnNorm(Rig& rig, Random& random, int width)
      : TableNorm(random, width, false), norm(rig.load_norm(*this, DType::f32)) {}

  Norm norm;
};

Table weighted_sum(Table left, float left_factor, const Table& right, float right_factor) {
  for (std::size_t i = 0; i < left.values.size(); ++i) {
    left.values[i] = left.values[i] * left_factor + right.values[i] * right_factor;
  }
  return left;
}

testing::AssertionResult is_near(const Table& got, const Table& wanted, float tolerance = 1e-4F) {
  return matches(got, wanted, Table(wanted.rows, wanted.width, tolerance));
}

TEST_P(Residual, AddsNormedTermsInPlace) {
  for (const int width : {8, 256, 2816, 5376, kWidestNormedSum}) {
    for (const bool has_other : {false, true}) {
      Random random(width);
      const Table term = random.table(kResidualRows, width, 1);
      const Table other = random.table(kResidualRows, width, 3);
      const Table base = random.table(kResidualRows, width, 2);
      const OwnNorm outer(rig(), random, width);
      const OwnNorm of_term(rig(), random, width);
      const OwnNorm of_other(rig(), random, width);
      const Tensor terms = rig().output(term, DType::f32);
      const Tensor others = rig().output(other, DType::f32);
      const Tensor sums = rig().output(base, DType::f32);
      rig().device().residual_ops().add_normed(terms.rows,
                                               {.norm = &outer.norm,
                                                .base = sums.rows,
                                                .base_factor = 3,
                                                .factor = 0.5F,
                                                .other = has_other ? others.rows : Rows{},
                                                .term_norm = &of_term.norm,
                                                .other_norm = &of_other.norm,
                                                .copies = {terms.rows, others.rows}},
                                               sums.rows);
      const Table inner = has_other ? weighted_sum(of_term.apply(term), 1, of_other.apply(other), 1) : term;
      const Table got = rig().read(sums);
      EXPECT_TRUE(is_near(got, weighted_sum(base, 1.5F, outer.apply(inner), 0.5F))) << width << has_other;
      EXPECT_TRUE(equals(rig().read(terms), got));
      EXPECT_TRUE(equals(rig().read(others), got));
    }
  }
}

TEST_P(Residual, TellsTextFromEmbeddingRows) {
  HostBatch batch;
  batch.add(kResidualRows, kResidualRows, {0});
  batch.rows[1].token = 5;
  batch.rows[3].embedding_row = 0;
  const DeviceBatch uploaded = rig().upload(batch);
  const Table rows = Random(1).table(kResidualRows, 24, 1);
  const Tensor scaled = rig().output(rows, DType::f32);
  rig().device().residual_ops().add_normed(scaled.rows, {.factor = 4, .text_rows = uploaded.batch.rows}, scaled.rows);
  Table wanted = weighted_sum(rows, 4, rows, 0);
  std::copy_n(&rows.at(3, 0), rows.width, &wanted.at(3, 0));
  EXPECT_TRUE(equals(rig().read(scaled), wanted));

  const Tensor replaced = rig().output(batch.rows);
  rig().device().residual_ops().replace_embedding_rows(uploaded.batch, 9, replaced.as<BatchRow>());
  const std::vector<BatchRow> got = rig().read_as<BatchRow>(replaced);
  EXPECT_EQ(std::tuple(got[1].token, got[3].token, got[3].embedding_row), std::tuple(5, 9, -1));
}

TEST_P(Residual, CapsOnlyOrdinaryLogits) {
  Table logits = Random(2).table(3, 20011, 200);
  Table wanted = logits;
  for (float& logit : wanted.values) logit = 30 * std::tanh(logit / 30);
  logits.at(1, 7) = wanted.at(1, 7) = std::numeric_limits<float>::lowest();
  logits.at(2, 20010) = INFINITY;
  const Tensor capped = rig().output(logits, DType::f32);
  rig().device().residual_ops().cap_logits(capped.rows, 30);
  Table got = rig().read(capped);
  EXPECT_EQ(std::exchange(got.at(2, 20010), wanted.at(2, 20010)), INFINITY);
  EXPECT_TRUE(is_near(got, wanted, 2e-5F));
}

TEST_P(Residual, CopiesAndGatesColumns) {
  for (const DType compute_type : rig().compute_types()) {
    const DType type = rig().device().activation_type(compute_type);
    Random random(3);
    const Table from = exact_in_every_type(random.table(kResidualRows, 2200, 2));
    Table wanted(kResidualRows, 2120, 7);
    const Tensor source = rig().input(from, type);
    const Tensor copied = rig().output(wanted, type);
    rig().device().residual_ops().copy_columns(source.rows, 16, copied.rows, 8, 2104);
    for (int row = 0; row < kResidualRows; ++row) std::copy_n(&from.at(row, 16), 2104, &wanted.at(row, 8));
    EXPECT_TRUE(equals(rig().read(copied), wanted));

    Table gated = random.table(kResidualRows, 264, 4);
    const Tensor gates = rig().input(gated, DType::f32);
    const Tensor table = rig().input(from, DType::f32);
    const Tensor output = rig().output(kResidualRows, gated.width, type);
    rig().device().residual_ops().gate_columns(gates.rows, table.rows, 528, output.rows);
    for (int row = 0; row < kResidualRows; ++row) {
      for (int i = 0; i < gated.width; ++i) {
        float& x = gated.at(row, i);
        x = x / 2 * (1 + std::tanh(0.79788456F * (x + 0.044715F * x * x * x))) * from.at(row, 528 + i);
      }
    }
    EXPECT_TRUE(is_near(rig().read(output), gated, 16 * rounding_error(type)));
  }
}

TEST_P(Residual, NormsAllHeadsTogether) {
  for (const DType compute_type : rig().compute_types()) {
    const DType type = rig().device().activation_type(compute_type);
    Random random(4);
    const Table rows = exact_in_every_type(random.table(kResidualRows, 1536 + 2 * 128, 2));
    const OwnNorm query(rig(), random, 1536);
    const OwnNorm key(rig(), random, 128);
    const Tensor qkv = rig().output(rows, type);
    const Tensor means = rig().output(kResidualRows, kMeanSquaresWidth, DType::f32);
    JointNorms norms{&query.norm, &key.norm, 1536, 128, 2 * 1536, 128, false};
    rig().device().residual_ops().find_mean_squares(qkv.rows, norms, means.rows);
    const Table share = rig().read(means);

    norms.all_query_columns = 1536;
    norms.counts_keys = true;
    rig().device().residual_ops().find_mean_squares(qkv.rows, norms, means.rows);
    Table half(kResidualRows, kMeanSquaresWidth);
    for (int row = 0; row < kResidualRows; ++row) half.at(row, 0) = rig().read(means).at(row, 0) / 2;
    EXPECT_TRUE(is_near(share, half));
    rig().device().residual_ops().apply_joint_norms(qkv.rows, norms, means.rows);
    EXPECT_TRUE(is_near(rig().read(qkv), key.apply(query.apply(rows), 1536), 8 * rounding_error(type)));
  }
}

}  // namespace
}  // namespace tailrace::ops
