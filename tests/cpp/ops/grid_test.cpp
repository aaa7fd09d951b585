#include "device/grid.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <set>
#include <tuple>
#include <utility>
#include <vector>

#include "base/error.h"
#include "ops/rig.h"
#include "ops/stored.h"

namespace tailrace::ops {
namespace {

TAILRACE_OP_SUITE(Grid);

TEST(PatchGrid, GivesEveryPatchOneRow) {
  for (int sizes = 0; sizes < 9 * 9 * 5; ++sizes) {
    const PatchGrid grid{1 + sizes % 9, 1 + sizes / 9 % 9, sizes / 81, 1 + sizes % 3};
    std::set<std::pair<int, int>> places;
    for (int row = 0; row < grid.patches(); ++row) {
      const auto [x, y] = grid.patch_place(row);
      ASSERT_TRUE(x >= 0 && x < grid.columns * grid.merge && y >= 0 && y < grid.rows * grid.merge) << sizes;
      places.emplace(x, y);
    }
    ASSERT_EQ(std::ssize(places), grid.patches()) << sizes;
  }
}

TEST_P(Grid, CutPatches) {
  for (const auto& [grid, side, frames, moving] : {std::tuple{PatchGrid{1, 1, 0, 1}, 14, 1, false},
                                                   {PatchGrid{5, 6, 4, 2}, 14, 2, false},
                                                   {PatchGrid{3, 2, 2, 3}, 5, 3, false},
                                                   {PatchGrid{5, 6, 4, 2}, 16, 2, true},
                                                   {PatchGrid{3, 2, 2, 3}, 5, 3, true}}) {
    const PatchFormat format{side, frames, {0.48F, 0.4F, 0.6F}, {0.22F, 0.3F, 0.5F}, moving};
    Random random(side);
    const int area = grid.patches() * side * side;
    std::vector<std::uint8_t> pixels(std::size_t{3} * area * (moving ? frames : 1));
    for (std::uint8_t& value : pixels) value = static_cast<std::uint8_t>(random.below(256));
    const int first_row = grid.patches() / 3;
    const int inputs = 3 * frames * side * side;
    Table wanted(grid.patches() - first_row, round_up(inputs, rig().device().traits().input_multiple));
    for (int cell = 0; cell < wanted.rows * inputs; ++cell) {
      const auto [x, y] = grid.patch_place(first_row + cell / inputs);
      const int input = cell % inputs;
      const int channel = input / (inputs / 3);
      const int frame = moving ? input / (side * side) % frames : 0;
      const int place =
          frame * area + (y * side + input / side % side) * grid.columns * grid.merge * side + x * side + input % side;
      wanted.at(cell / inputs, input) =
          (static_cast<float>(pixels[3 * place + channel]) / 255 - format.mean[channel]) / format.deviation[channel];
    }
    const Tensor picture = rig().input(pixels);
    for (const DType type :
         {DType::f32, rig().device().activation_type(DType::f16), rig().device().activation_type(DType::bf16)}) {
      const Tensor patches = rig().output(wanted.rows, wanted.width, type);
      rig().device().grid_ops().cut_patches(picture.as<std::uint8_t>(), grid, format, first_row, patches.rows);
      EXPECT_TRUE(matches(rig().read(patches), wanted, Table(wanted.rows, wanted.width, 3 * rounding_error(type))))
          << "patches of " << side << " in " << name_of(type);
    }
  }
}

TEST_P(Grid, AddPositions) {
  // One patch; a line of them; a table that is shrunk, stretched, or both; and a table of one entry.
  for (const auto& [grid, side, width] : {std::tuple{PatchGrid{1, 1, 0, 1}, 3, 8},
                                          {PatchGrid{7, 1, 0, 1}, 4, 72},
                                          {PatchGrid{2, 3, 0, 2}, 9, 288},
                                          {PatchGrid{5, 1, 0, 2}, 6, 1152},
                                          {PatchGrid{5, 6, 4, 2}, 4, 16},
                                          {PatchGrid{2, 2, 0, 2}, 1, 8}}) {
    Random random(width);
    const Table table = exact_in_every_type(random.table(side * side, width, 1));
    const int first_row = grid.patches() / 3;
    Table wanted = random.table(grid.patches() - first_row, width, 1);
    const Tensor rows = rig().output(wanted, DType::f32);
    const auto share = [entries = side](int entry, int place, int places) {
      return std::max(0.0, 1 - std::abs(entry - place * (entries - 1.0) / std::max(places - 1, 1)));
    };
    for (int row = 0; row < wanted.rows; ++row) {
      const auto [x, y] = grid.patch_place(first_row + row);
      for (int entry = 0; entry < table.rows; ++entry) {
        const auto weight = static_cast<float>(share(entry % side, x, grid.columns * grid.merge) *
                                               share(entry / side, y, grid.rows * grid.merge));
        for (int column = 0; column < width; ++column) wanted.at(row, column) += weight * table.at(entry, column);
      }
    }
    const auto loaded = rig().load_vector(table, DType::bf16);
    rig().device().grid_ops().add_positions(*loaded, side, grid, first_row, rows.rows);
    EXPECT_TRUE(matches(rig().read(rows), wanted, Table(wanted.rows, width, 1e-5F))) << "rows of " << width;
  }
}

TEST_P(Grid, AddFeatures) {
  constexpr int kFirstRow = 5;
  for (const int width : {8, 328}) {
    Random random(width);
    const Table features = random.table(4, width, 1);
    // Text, a caller's own embeddings, and an image's rows.
    std::vector<BatchRow> rows;
    for (const int embedding_row : {-1, 0, 4, 8, 5, -1, 7, 5}) rows.push_back({.embedding_row = embedding_row});
    Table wanted = random.table(static_cast<int>(rows.size()), width, 1);
    const Tensor residual = rig().output(wanted, DType::f32);
    for (const auto& [row, feature] : {std::pair{3, 3}, {4, 0}, {6, 2}, {7, 0}}) {
      for (int column = 0; column < width; ++column) wanted.at(row, column) += features.at(feature, column);
    }
    const Tensor staged = rig().input(rows);
    const Tensor table = rig().input(features, DType::f32);
    rig().device().grid_ops().add_features(staged.as<BatchRow>(), kFirstRow, table.rows, residual.rows);
    EXPECT_TRUE(equals(rig().read(residual), wanted)) << "rows of " << width;
  }
}

struct GridAttention {
  PatchGrid grid;
  int heads = 0;
  float rope_base = 0;
  bool windowed = false;
  float amplitude = 1;
  bool x_first = false;
  float second_factor = 1;
};

/// With the queries and keys rounded to `type`, as a device leaves them.
Table rotated(Table qkv, const GridAttention& attention, DType type) {
  const int size = qkv.width / 3 / attention.heads;
  const int quarter = size / 4;
  for (int row = 0; row < qkv.rows; ++row) {
    const auto [x, y] = attention.grid.patch_place(row);
    for (int column = 0; column < 2 * attention.heads * size; ++column) {
      const int pair = column % size;
      if (pair >= size / 2) continue;
      const auto [major, minor] = attention.x_first ? std::pair(x, y) : std::pair(y, x);
      const double angle = (pair < quarter ? major : double{attention.second_factor} * minor) /
                           std::pow(attention.rope_base, 1.0 * (pair % quarter) / quarter);
      const double first = attention.amplitude * qkv.at(row, column);
      const double second = attention.amplitude * qkv.at(row, column + size / 2);
      qkv.at(row, column) = rounded(static_cast<float>(first * std::cos(angle) - second * std::sin(angle)), type);
      qkv.at(row, column + size / 2) =
          rounded(static_cast<float>(second * std::cos(angle) + first * std::sin(angle)), type);
    }
  }
  return qkv;
}

/// Windows follow from the patches' places here, and not from the order of the rows.
Table attended_in_grid(const Table& qkv, const GridAttention& attention) {
  const PatchGrid& grid = attention.grid;
  std::vector<std::pair<int, int>> windows(qkv.rows);
  for (int row = 0; attention.windowed && row < qkv.rows; ++row) {
    const auto [x, y] = grid.patch_place(row);
    windows[row] = {x / (grid.window * grid.merge), y / (grid.window * grid.merge)};
  }
  Table result(qkv.rows, qkv.width / 3);
  const int size = result.width / attention.heads;
  test_threads().for_each(qkv.rows * attention.heads, [&](int task, int /*thread*/) {
    const int row = task / attention.heads;
    const int first = task % attention.heads * size;
    std::vector<double> sums(size + 1);
    for (int key = 0; key < qkv.rows; ++key) {
      if (windows[key] != windows[row]) continue;
      double score = 0;
      for (int i = first; i < first + size; ++i) score += qkv.at(row, i) * qkv.at(key, result.width + i);
      const double weight = std::exp(score / std::sqrt(size));
      for (int i = 0; i < size; ++i) sums[i] += weight * qkv.at(key, 2 * result.width + first + i);
      sums[size] += weight;
    }
    for (int i = 0; i < size; ++i) result.at(row, first + i) = static_cast<float>(sums[i] / sums[size]);
  });
  return result;
}

void check_grid_attention(Rig& rig, const Target& target, const GridAttention& attention, int head_dim) {
  const int rows = attention.grid.patches();
  const int width = attention.heads * head_dim;
  Table qkv = Random(rows).table(rows, 3 * width, 1);
  // Every other row attends sharply.
  for (int cell = 0; cell < rows * width; ++cell) qkv.at(cell / width, cell % width) *= cell / width % 2 == 1 ? 8 : 1;
  qkv = exact_in_every_type(qkv);
  for (const DType compute_type : rig.compute_types()) {
    SCOPED_TRACE(concat(attention.grid.columns, " x ", attention.grid.rows, attention.windowed ? " in windows, " : ", ",
                        attention.heads, " heads of ", head_dim, ", in ", name_of(compute_type)));
    const DType type = rig.device().activation_type(compute_type);
    Needs needs = small_needs(rows, compute_type);
    needs.span_head_dim = head_dim;
    rig.device().reserve(needs);
    const auto run = [&] {
      const Tensor input = rig.output(qkv, type);
      const Tensor output = rig.output(rows, width, type);
      rig.device().grid_ops().apply_rope(input.rows, {attention.grid, attention.heads, attention.rope_base,
                                                      attention.amplitude, attention.x_first, attention.second_factor});
      rig.device().attend_spans(input.rows, attention.grid.spans(attention.windowed), attention.heads, output.rows);
      return std::pair{rig.read(input), rig.read(output)};
    };
    const auto [left, got] = run();
    // An angle carries f32's error, times a value of up to 12.
    const float turn_error = 24 * rounding_error(type) + 1e-4F;
    EXPECT_TRUE(matches(left, rotated(qkv, attention, type), Table(rows, qkv.width, turn_error)));
    EXPECT_TRUE(
        matches(got, attended_in_grid(left, attention), Table(rows, width, 4 * target.attention_error(type) + 1e-5F)));
    EXPECT_TRUE(equals(run().second, got)) << "differs when run again";
  }
}

TEST_P(Grid, Attend) {
  // One patch; less than a window; whole windows; partial ones at either edge and at both; windows longer than a block.
  std::vector<PatchGrid> grids{{1, 1, 1, 1}, {3, 2, 4, 2}, {8, 4, 4, 2}, {9, 4, 4, 2},
                               {2, 7, 4, 2}, {6, 9, 4, 2}, {5, 4, 4, 3}, {7, 5, 3, 1}};
  if (GetParam().cuda) grids.push_back({21, 13, 4, 2});
  for (const PatchGrid& grid : grids) {
    if (kIsEmulated && grid.patches() > 70) continue;
    for (const auto& [heads, size] : {std::pair{1, 64}, {3, 80}, {2, 128}}) {
      for (const bool windowed : {false, true})
        check_grid_attention(rig(), GetParam(), {grid, heads, 100, windowed}, size);
    }
  }
  check_grid_attention(rig(), GetParam(), {{5, 2, 4, 2}, 28, 10000, true}, GetParam().cuda ? 80 : 24);
  check_grid_attention(rig(), GetParam(), {{3, 2, 0, 2}, 2, 100, false, 0.8F}, 80);
  check_grid_attention(rig(), GetParam(), {{3, 2, 0, 3}, 2, 100, false, 1, true, 0.75F}, 64);
}

}  // namespace
}  // namespace tailrace::ops
