#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>
#include <tuple>
#include <utility>

#include "device/grid.h"
#include "ops/rig.h"

namespace tailrace::ops {
namespace {

TAILRACE_OP_SUITE(TowerRows);

TEST_P(TowerRows, AddAxisPositions) {
  constexpr int kEntries = 16;
  for (const auto& [grid, width] : {std::pair{PatchGrid{16, 2, 0, 1}, 8}, {PatchGrid{2, 5, 0, 3}, 328}}) {
    Random random(width);
    const Table table = exact_in_every_type(random.table(2 * kEntries, width, 1));
    const int first_row = grid.patches() / 3;
    Table wanted = random.table(grid.patches() - first_row, width, 1);
    const Tensor rows = rig().output(wanted, DType::f32);
    for (int row = 0; row < wanted.rows; ++row) {
      const auto [x, y] = grid.patch_place(first_row + row);
      for (int column = 0; column < width; ++column) {
        wanted.at(row, column) += table.at(x, column) + table.at(kEntries + y, column);
      }
    }
    const auto loaded = rig().load_vector(table, DType::bf16);
    rig().device().grid_ops().add_axis_positions(*loaded, kEntries, grid, first_row, rows.rows);
    EXPECT_TRUE(equals(rig().read(rows), wanted)) << "rows of " << width;
  }
}

TEST_P(TowerRows, NormalizeHeads) {
  for (const auto& [heads, size, dimensions] : {std::tuple{1, 64, 64}, {16, 80, 72}, {7, 128, 128}}) {
    Random random(heads);
    const TableNorm queries(random, size, false);
    const TableNorm keys(random, size, false);
    const Table qkv = exact_in_every_type(random.table(5, 3 * heads * size, 4));
    Table wanted = qkv;
    for (int head = 0; head < 5 * 3 * heads; ++head) {
      float* values = &wanted.values[std::size_t{1} * head * size];
      double squares = 0;
      for (int index = 0; index < size; ++index) squares += values[index] * values[index];
      const int kind = head / heads % 3;
      for (int index = 0; index < size; ++index) {
        values[index] *= static_cast<float>((kind == 2 ? 1 : (kind == 0 ? queries : keys).weights.at(0, index)) /
                                            std::sqrt(squares / dimensions + TableNorm::kEpsilon));
      }
    }
    const Norm query_norm = rig().load_norm(queries, DType::bf16);
    const Norm key_norm = rig().load_norm(keys, DType::f16);
    for (const DType compute_type : rig().compute_types()) {
      const DType type = rig().device().activation_type(compute_type);
      const Tensor rows = rig().output(qkv, type);
      rig().device().grid_ops().normalize_heads(rows.rows, heads, dimensions, query_norm, key_norm);
      EXPECT_TRUE(matches_rounded(rig().read(rows), wanted, type, 2)) << heads << " heads in " << name_of(type);
    }
  }
}

TEST_P(TowerRows, Clamp) {
  for (const auto& [width, first_column, least] :
       {std::tuple{8, 0, -0.5F}, {1100, 12, -0.25F}, {72, 72, -std::numeric_limits<float>::infinity()}}) {
    Random random(width);
    const Table input = exact_in_every_type(random.table(3, width, 1));
    const Table initial = exact_in_every_type(random.table(3, width + 2 * first_column, 4));
    Table wanted = initial;
    for (int cell = 0; cell < 3 * width; ++cell) {
      wanted.at(cell / width, first_column + cell % width) = std::clamp(input.values[cell], least, 0.75F);
    }
    const Bounds bounds{rig().load_vector(Table(1, 1, least), DType::bf16),
                        rig().load_vector(Table(1, 1, 0.75F), DType::f32)};
    for (const DType type :
         {DType::f32, rig().device().activation_type(DType::f16), rig().device().activation_type(DType::bf16)}) {
      const Tensor from = rig().output(input, type);
      const Tensor to = first_column == 0 ? from : rig().output(initial, type);
      rig().device().grid_ops().clamp(from.rows, bounds, to.rows, first_column);
      EXPECT_TRUE(equals(rig().read(to), wanted)) << "rows of " << width << " in " << name_of(type);
    }
  }
}

TEST_P(TowerRows, ApplyGates) {
  Random random(1);
  Table gates = exact_in_every_type(random.table(3, 1100, 4));
  gates.at(0, 0) = -2048;
  const Table values = exact_in_every_type(random.table(3, 1100, 1));
  for (const Activation activation : {Activation::gelu, Activation::gelu_tanh}) {
    Table wanted = values;
    for (std::size_t cell = 0; cell < wanted.values.size(); ++cell) {
      const double x = gates.values[cell];
      const double rise = activation == Activation::gelu
                              ? std::erf(x / std::numbers::sqrt2)
                              : std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x));
      wanted.values[cell] *= static_cast<float>(x * (1 + rise) / 2);
    }
    Table tolerances = wanted;
    for (const DType compute_type : rig().compute_types()) {
      const DType type = rig().device().activation_type(compute_type);
      std::ranges::transform(wanted.values, tolerances.values.begin(),
                             [&](float value) { return 2 * rounding_error(type) * std::abs(value) + 1e-6F; });
      const Tensor input = rig().input(gates, type);
      const Tensor rows = rig().output(values, type);
      rig().device().grid_ops().apply_gates(input.rows, activation, rows.rows);
      EXPECT_TRUE(matches(rig().read(rows), wanted, tolerances)) << name_of(type);
    }
  }
}

TEST_P(TowerRows, Pool) {
  for (const auto& [run, width, standardizes] : {std::tuple{1, 8, false}, {9, 1152, true}, {16, 72, false}}) {
    Random random(run);
    const Table input = random.table(3 * run, width, 1);
    const TableNorm standard(random, width, true);
    Table wanted(3, width);
    for (int cell = 0; cell < 3 * width; ++cell) {
      double sum = 0;
      for (int part = 0; part < run; ++part) sum += input.at(cell / width * run + part, cell % width);
      wanted.values[cell] = static_cast<float>(3 * sum / run);
      if (!standardizes) continue;
      wanted.values[cell] =
          (wanted.values[cell] - standard.biases.at(0, cell % width)) * standard.weights.at(0, cell % width);
    }
    const Norm loaded = rig().load_norm(standard, DType::bf16);
    const Tensor rows = rig().input(input, DType::f32);
    const Tensor output = rig().output(3, width, DType::f32);
    rig().device().grid_ops().pool(
        rows.rows, standardizes ? PatchPooling{3, loaded.bias, loaded.weight} : PatchPooling{3}, output.rows);
    EXPECT_TRUE(matches(rig().read(output), wanted, Table(3, width, 1e-5F))) << "runs of " << run;
  }
}

}  // namespace
}  // namespace tailrace::ops
