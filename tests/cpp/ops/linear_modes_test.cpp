// What only a GPU does to GEMMs: batch invariance as a mode, FP8 activations and merged launches. The ordinary
// mode, which linear_test.cpp holds to the plain path, is the reference here.
#include <algorithm>
#include <array>
#include <cmath>

#include "base/error.h"
#include "ops/rig.h"
#include "ops/stored.h"

namespace tailrace::ops {
namespace {

constexpr int kModeRows = 61;
constexpr Format kDense{DType::f16};

TAILRACE_OP_SUITE(LinearModes);

enum class Role : std::uint8_t { normed, gated, accumulated, head };

/// One of a decoder's GEMMs, with rows whose sizes differ ten thousandfold.
class Gemm {
 public:
  Gemm(Rig& rig, DType type, Format format, int outputs, int inputs, Role role) : rig_(rig), type_(type), role_(role) {
    const RandomMatrix stored(format, outputs, inputs, role == Role::normed, 1);
    matrix_ = rig.load({{{stored.stored(), 0, outputs}}, role == Role::gated}, type);
    Random random(inputs);
    input_ = random.table(kModeRows, inputs, 1);
    for (int row = 0; row < kModeRows; ++row) {
      const float size = random.pick({0.01F, 1.0F, 100.0F});
      for (int column = 0; column < inputs; ++column) input_.at(row, column) *= size;
    }
    norm_ = rig.load_norm(TableNorm(random, inputs, false), DType::f32);
    initial_ = random.table(kModeRows, outputs, 0.001F);
  }

  void use(const Numerics& numerics, int rows) {
    Needs needs = small_needs(rows, type_);
    needs.attention.numerics = numerics;
    needs.matrices = {{matrix_.get(), rows}};
    rig_.device().reserve(needs);
  }

  Table run(int rows, bool may_round_input = true) {
    const bool accumulates = role_ == Role::accumulated;
    const Tensor input = rig_.input(input_, accumulates ? type_ : DType::f32, rows);
    const Tensor output = accumulates ? rig_.output(initial_, DType::f32, rows)
                                      : rig_.output(rows, matrix_->outputs(), role_ == Role::head ? DType::f32 : type_);
    rig_.device().linear(
        input.rows, *matrix_, output.rows,
        {.norm = accumulates ? nullptr : &norm_, .accumulate = accumulates, .may_round_input = may_round_input});
    return rig_.read(output);
  }

 private:
  Rig& rig_;
  DType type_;
  Role role_;
  std::shared_ptr<const Matrix> matrix_;
  Norm norm_;
  Table input_;
  Table initial_;
};

/// `share` of each element's size and of its row's root mean square.
Table tolerances_of(const Table& wanted, float share) {
  Table tolerances = wanted;
  for (int row = 0; row < wanted.rows; ++row) {
    double squares = 0;
    for (int column = 0; column < wanted.width; ++column) squares += std::pow(wanted.at(row, column), 2);
    const auto typical = static_cast<float>(std::sqrt(squares / wanted.width));
    for (int column = 0; column < wanted.width; ++column) {
      tolerances.at(row, column) = share * (typical + std::fabs(wanted.at(row, column)));
    }
  }
  return tolerances;
}

/// The length of the errors over that of the values, in the row where that is largest.
double worst_row_error(const Table& got, const Table& wanted) {
  double worst = 0;
  for (int row = 0; row < got.rows; ++row) {
    double errors = 0;
    double values = 0;
    for (int column = 0; column < got.width; ++column) {
      const double value = wanted.at(row % wanted.rows, column);
      errors += std::pow(got.at(row, column) - value, 2);
      values += value * value;
    }
    if (!(errors <= worst * worst * values)) worst = std::sqrt(errors / values);
  }
  return worst;
}

struct ModeCase {
  Format format;
  int outputs;
  int inputs;
  Role role;

  std::string name(DType type) const {
    return concat(name_of(type), ", group ", format.group_size, ", ", outputs, " x ", inputs);
  }
};

TEST_P(LinearModes, InvariantRowsIgnoreTheirBatch) {
  if (!GetParam().cuda) GTEST_SKIP() << "A CPU's rows always do, as the Linear tests check.";
  for (const DType type : rig().compute_types()) {
    for (const ModeCase& spec :
         {ModeCase{kAwq128, 776, 4096, Role::normed}, ModeCase{kAwq128, 2000, 896, Role::gated},
          ModeCase{kAwq64, 576, 1600, Role::accumulated}, ModeCase{kAwq128, 2056, 8320, Role::accumulated},
          ModeCase{kDense, 776, 2048, Role::normed}, ModeCase{kDense, 2000, 200, Role::gated},
          ModeCase{kDense, 576, 1544, Role::accumulated}, ModeCase{kDense, 1001, 576, Role::head},
          ModeCase{kNvfp4, 704, 2880, Role::accumulated}, ModeCase{kMxfp4, 2880, 704, Role::gated},
          ModeCase{kInt8Rows, 776, 704, Role::normed}}) {
      SCOPED_TRACE(spec.name(type));
      Gemm gemm(rig(), type, spec.format, spec.outputs, spec.inputs, spec.role);
      gemm.use({}, kModeRows);
      const Table ordinary = gemm.run(kModeRows);
      gemm.use({.batch_invariant = true}, 2049);
      const Table wanted = gemm.run(kModeRows);
      EXPECT_TRUE(matches(wanted, ordinary, tolerances_of(ordinary, 16 * rounding_error(type))));
      for (const int rows : {1, 4, 9, 17, 33, 96, 128, 129, 600, 2049}) {
        EXPECT_TRUE(equals(gemm.run(rows), wanted)) << rows << " rows";
      }
    }
  }
}

TEST_P(LinearModes, Fp8LosesNoMoreThanItsRounding) {
  if (!GetParam().cuda) GTEST_SKIP() << "A CPU has no FP8.";
  for (const DType type : rig().compute_types()) {
    for (const ModeCase& spec :
         {ModeCase{kAwq128, 3208, 896, Role::normed}, ModeCase{kAwq64, 3200, 576, Role::gated},
          ModeCase{kAwq128, 2560, 14336, Role::accumulated}, ModeCase{kAwq64, 200, 8256, Role::normed},
          ModeCase{kDense, 3208, 208, Role::normed}, ModeCase{kDense, 200, 16400, Role::accumulated},
          ModeCase{kNvfp4, 3208, 704, Role::accumulated}, ModeCase{kInt8Rows, 3208, 704, Role::normed}}) {
      SCOPED_TRACE(spec.name(type));
      Gemm gemm(rig(), type, spec.format, spec.outputs, spec.inputs, spec.role);
      gemm.use({}, 650);
      const Table exact = gemm.run(650);
      try {
        gemm.use({.fp8_activations = true}, 650);
      } catch (const InvalidArgumentError& error) {
        GTEST_SKIP() << error.what();
      }
      EXPECT_TRUE(equals(gemm.run(650, false), exact));
      // Rounding to 3 bits errs by 2.6% on average, in each operand and in each half of a gated GEMM.
      const double expected = 0.026 * (spec.role == Role::gated ? 2.2 : 1.42);
      const Table got = gemm.run(650);
      const double error = worst_row_error(got, exact);
      EXPECT_LT(error, 1.35 * expected);
      EXPECT_GT(error, 0.5 * expected);
      EXPECT_TRUE(matches(got, exact, tolerances_of(exact, spec.role == Role::gated ? 1.5F : 0.25F)));
    }
  }
}

TEST_P(LinearModes, DeclaredFp8RoundsInputsAndNoWeight) {
  if (!GetParam().cuda) GTEST_SKIP() << "A CPU has no FP8.";
  const auto fp8 = [](int outputs, int inputs) { return Format{DType::f32, inputs, WeightFormat::fp8, 0, outputs}; };
  const bool is_hopper = rig().device().description().find("sm90") != std::string::npos;
  try {
    Gemm(rig(), DType::f16, kDense, 8, 16, Role::normed).use({.fp8_activations = true}, 1);
  } catch (const InvalidArgumentError& error) {
    GTEST_SKIP() << error.what();
  }
  for (const auto& [spec, is_rounded] : {std::pair{ModeCase{fp8(128, 128), 3208, 896, Role::normed}, is_hopper},
                                         {{fp8(128, 128), 200, 17408, Role::accumulated}, is_hopper},
                                         {{fp8(1, 128), 9000, 256, Role::gated}, is_hopper},
                                         {{fp8(1, 1024), 2560, 1024, Role::accumulated}, true},
                                         {{fp8(1, 576), 776, 576, Role::normed}, true},
                                         {{fp8(64, 64), 776, 576, Role::normed}, false},
                                         {{kAwq128, 776, 512, Role::normed}, false}}) {
    const DType type = spec.role == Role::normed ? DType::f16 : DType::bf16;
    SCOPED_TRACE(spec.name(type));
    Gemm gemm(rig(), type, spec.format, spec.outputs, spec.inputs, spec.role);
    for (const int rows : {97, 256, 512, 1301, 2400}) {
      if (rows < 512 && !(is_hopper && spec.inputs % 128 == 0)) continue;
      gemm.use({}, rows);
      const Table exact = gemm.run(rows);
      gemm.use({.declared_fp8_activations = true}, rows);
      const double error = worst_row_error(gemm.run(rows), exact);
      const double expected = !is_rounded ? 0 : spec.role == Role::gated ? 0.045 : 0.026;
      EXPECT_LE(error, 1.35 * expected) << rows << " rows";
      EXPECT_GE(error, 0.5 * expected) << rows << " rows";
    }
  }
}

// Hopper has a kernel for each tall tile where a matrix has one scale for each output, and one for all the others.
TEST_P(LinearModes, EveryHeightOfFp8TileGivesTheSame) {
  if (GetParam().path != "sm90") GTEST_SKIP() << "Only Hopper multiplies FP8 weights as they are packed.";
  constexpr int kOutputs = 66 * 256 - 8;
  constexpr int kInputs = 384;
  for (const Role role : {Role::normed, Role::gated, Role::accumulated}) {
    Gemm gemm(rig(), DType::bf16, {DType::f32, kInputs, WeightFormat::fp8}, kOutputs, kInputs, role);
    gemm.use({.declared_fp8_activations = true}, 320);
    const Table wanted = gemm.run(2 * kModeRows);
    for (const int rows : {190, 224, 255, 288, 320}) EXPECT_TRUE(equals(gemm.run(rows), wanted)) << rows << " rows";
  }
}

TEST_P(LinearModes, APairGivesWhatEachDoesAlone) {
  if (!GetParam().cuda) GTEST_SKIP() << "A CPU runs one after the other.";
  for (const DType type : rig().compute_types()) {
    for (const auto& [format, inputs, outputs] : {std::tuple{kAwq128, 5120, 96},
                                                  {kAwq64, 576, 6},
                                                  {kDense, 2048, 257},
                                                  {kNvfp4, 704, 32},
                                                  {Format{DType::f32, 128, WeightFormat::fp8}, 2048, 64}}) {
      const auto load = [&, inputs = inputs](const Format& own, int count) {
        return rig().load({{{RandomMatrix(own, count, inputs, false, count).stored(), 0, count}}}, type);
      };
      const std::array matrices{load(format, inputs == 576 ? 9000 : 776), load(kDense, outputs)};
      Random random(inputs);
      const Norm norm = rig().load_norm(TableNorm(random, inputs, false), DType::f32);
      Needs needs = small_needs(60, type);
      needs.matrices = {{matrices[0].get(), 60}, {matrices[1].get(), 60}};
      rig().device().reserve(needs);
      for (const int rows : {1, 2, 4, 7, 17, 48, 60}) {
        const Tensor input = rig().input(random.table(rows, inputs, 1), DType::f32);
        const std::array both{rig().output(rows, matrices[0]->outputs(), type), rig().output(rows, outputs, type)};
        rig().device().linear_pair(input.rows, norm, *matrices[0], both[0].rows, *matrices[1], both[1].rows);
        for (int index = 0; index < 2; ++index) {
          const Tensor alone = rig().output(rows, matrices[index]->outputs(), type);
          rig().device().linear(input.rows, *matrices[index], alone.rows, {.norm = &norm});
          EXPECT_TRUE(equals(rig().read(both[index]), rig().read(alone))) << rows << " x " << inputs << ", " << index;
        }
      }
    }
  }
}

TEST_P(LinearModes, ANormSeesTheGemmBeforeIt) {
  if (!GetParam().cuda) GTEST_SKIP() << "A CPU finishes each op before the next.";
  for (const DType type : rig().compute_types()) {
    for (const int width : {200, 4096, 6144, 8200}) {
      const RandomMatrix stored(kAwq128, width, 2048, false, 1);
      const auto matrix = rig().load({{{stored.stored(), 0, width}}}, type);
      Random random(width);
      const TableNorm table_norm(random, width, false);
      const Norm norm = rig().load_norm(table_norm, DType::f32);
      Needs needs = small_needs(160, type);
      needs.matrices = {{matrix.get(), 160}};
      rig().device().reserve(needs);
      for (const int rows : {9, 64, 160}) {
        SCOPED_TRACE(concat(name_of(type), ", ", rows, " x ", width));
        const Tensor input = rig().input(random.table(rows, 2048, 1), type);
        const Table initial = random.table(rows, width, 2);
        const Tensor alone = rig().output(initial, DType::f32);
        const Tensor residual = rig().output(initial, DType::f32);
        const Tensor normed = rig().output(rows, width, type);
        rig().device().linear(input.rows, *matrix, alone.rows, {.accumulate = true});
        rig().device().linear(input.rows, *matrix, residual.rows, {.accumulate = true});
        rig().device().normalize(residual.rows, norm, normed.rows);
        const Table wanted = rig().read(alone);
        EXPECT_TRUE(equals(rig().read(residual), wanted));
        EXPECT_TRUE(matches_rounded(rig().read(normed), table_norm.apply(wanted), type, 2));
      }
    }
  }
}

/// The outputs of a prompt and then of two decode steps, whose rows come from a GEMM.
Table attend_after_gemm(Rig& rig, const AttentionShape& shape, int sequences, bool waits_between) {
  const bool has_bias = sequences % 2 == 0;
  const bool has_addend = sequences % 3 == 0;
  constexpr int kInputs = 4096;
  constexpr int kPrompt = 9 * kPageTokens - 1;
  const DType type = shape.compute_type;
  const RandomMatrix stored(kAwq128, shape.qkv_width(), kInputs, has_bias, 1);
  const auto matrix = rig.load({{{stored.stored(), 0, shape.qkv_width()}}}, type);
  Needs needs = small_needs(kPrompt, type);
  needs.attention = shape;
  needs.sequences = sequences + 1;
  needs.matrices = {{matrix.get(), kPrompt}};
  rig.device().reserve(needs);
  const auto cache = rig.device().create_cache(shape, 10 + sequences);
  const DeviceRope rope = rig.upload_rope(RopePairing::half_split, shape.head_dim);
  Random random(sequences);
  Table outputs;
  for (int step = 0; step < 3; ++step) {
    HostBatch host;
    host.add(step == 0 ? kPrompt : 1, kPrompt + step, {0, 1, 2, 3, 4, 5, 6, 7, 8, 9});
    for (int other = 1; other < sequences && step > 0; ++other) host.add(1, step, {9 + other});
    if (step > 0) host.add_padding();
    const DeviceBatch batch = rig.upload(host);
    const int rows = batch.batch.row_count;
    const Tensor input = rig.input(random.table(std::min(rows, kModeRows), kInputs, 0.3F), type, rows);
    const Tensor qkv = rig.output(rows, shape.qkv_width(), type);
    const Tensor output = rig.output(rows, shape.query_heads * shape.head_dim, type);
    const Tensor addend = rig.input(random.table(3, shape.qkv_width(), 1), type, rows);
    rig.device().plan_attention(batch.batch, *cache, rope.rope, std::array{0});
    rig.device().linear(input.rows, *matrix, qkv.rows, {.addend = has_addend ? addend.rows : Rows{}});
    if (waits_between) rig.read(qkv);
    rig.device().attend_paged(qkv.rows, batch.batch, *cache, {}, rope.rope, output.rows);
    outputs.append(rig.read(output));
  }
  return outputs;
}

TEST_P(LinearModes, AttentionSeesTheGemmBeforeIt) {
  if (!GetParam().cuda) GTEST_SKIP() << "A CPU finishes each op before the next.";
  for (const auto& [shape, sequences] : {std::pair{AttentionShape{1, 8, 2, 128, DType::f16}, 7},
                                         {{1, 14, 1, 128, DType::bf16, {.cache_bits = 8}}, 16},
                                         {{1, 15, 1, 128, DType::f16}, 9},
                                         {{1, 20, 1, 64, DType::bf16}, 63},
                                         {{1, 6, 1, 256, DType::f16, {.cache_bits = 4}}, 12}}) {
    EXPECT_TRUE(
        equals(attend_after_gemm(rig(), shape, sequences, false), attend_after_gemm(rig(), shape, sequences, true)))
        << shape.query_heads << " heads of " << shape.head_dim;
  }
}

}  // namespace
}  // namespace tailrace::ops
