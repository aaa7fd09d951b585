#include "device/encoder.h"

#include <numeric>

#include "ops/rig.h"

namespace tailrace::ops {
namespace {

TAILRACE_OP_SUITE(Encoder);

/// Texts of these lengths on a device. The last third of each has type 1, and its first token is not pooled.
struct SomeTexts {
  SomeTexts(Rig& rig, const std::vector<int>& lengths) {
    std::vector<PackedText> all;
    std::vector<BatchRow> all_rows;
    std::vector<TextTile> all_tiles;
    for (const int length : lengths) {
      const auto first = static_cast<int>(all_rows.size());
      for (int token = 0; token < length; ++token) {
        all_rows.push_back({.position = token % 7, .sequence = static_cast<int>(all.size())});
      }
      all.push_back({first, length, length - length / 3, length > 1 ? 1 : 0, length});
      for (int query = 0; query < length; query += kTextTileQueries) {
        const bool is_long = length > kTextTileQueries;
        all_tiles.insert(is_long ? all_tiles.begin() + packed.long_tiles++ : all_tiles.end(), {first, length, query});
      }
    }
    texts = rig.input(all);
    rows = rig.input(all_rows);
    tiles = rig.input(all_tiles);
    packed = {texts.as<PackedText>(), static_cast<int>(all.size()), tiles.as<TextTile>(),
              static_cast<int>(all_tiles.size()), packed.long_tiles};
  }

  Tensor texts;
  Tensor rows;
  Tensor tiles;
  PackedTexts packed;
};

int total_rows(const std::vector<int>& lengths) { return std::accumulate(lengths.begin(), lengths.end(), 0); }

testing::AssertionResult is_within(const Table& got, const Table& wanted, float tolerance) {
  return matches(got, wanted, Table(wanted.rows, wanted.width, tolerance));
}

TEST_P(Encoder, AttendsWithinEachText) {
  std::vector<int> lengths{1, 65, 17, 129, 2};
  if (GetParam().cuda) lengths.insert(lengths.end(), {64, 128, 144, 145, 192, 193, 256, 513, 3, 300});
  // On Hopper a block then takes several tiles.
  for (int length = 1; length < 400 && GetParam().cuda; length += 7) lengths.push_back(length);
  constexpr int kHeads = 3;
  for (const int head_dim : {32, 64}) {
    Table qkv = Random(head_dim).table(total_rows(lengths), 3 * kHeads * head_dim, 1);
    for (int row = 0; row < qkv.rows; row += 2) {
      for (int column = 0; column < kHeads * head_dim; ++column) qkv.at(row, column) *= 8;
    }
    qkv = exact_in_every_type(qkv);
    const auto attend = [&](Rig& on, DType compute_type) {
      const DType type = on.device().activation_type(compute_type);
      on.device().reserve(small_needs(qkv.rows, compute_type));
      const SomeTexts texts(on, lengths);
      const Tensor input = on.input(qkv, type);
      const Tensor output = on.output(qkv.rows, qkv.width / 3, type);
      on.device().encoder_ops().attend(input.rows, texts.packed, kHeads, output.rows);
      return on.read(output);
    };
    const Table wanted = attend(oracle(), DType::f16);
    for (const DType compute_type : rig().compute_types()) {
      const float error = GetParam().attention_error(rig().device().activation_type(compute_type));
      EXPECT_TRUE(is_within(attend(rig(), compute_type), wanted, 4 * error + 1e-5F)) << head_dim;
    }
  }
}

TEST_P(Encoder, AddsAndNormalizes) {
  for (const int width : {8, 384, 776, kMostEncoderWidth}) {
    Random random(width);
    const TableNorm norm(random, width, true);
    const Table before = random.table(5, width, 3);
    const Table terms = exact_in_every_type(random.table(5, width, 2));
    Table sums = before;
    for (std::size_t index = 0; index < sums.values.size(); ++index) sums.values[index] += terms.values[index];
    for (const DType compute_type : rig().compute_types()) {
      for (const bool has_term : {false, true}) {
        const DType type = rig().device().activation_type(compute_type);
        const Tensor term = rig().input(terms, type);
        const Tensor residual = rig().output(before, DType::f32);
        const Tensor narrow = type == DType::f32 ? residual : rig().output(before.rows, width, type);
        const Norm loaded = rig().load_norm(norm, DType::f32);
        rig().device().encoder_ops().add_and_normalize(has_term ? term.rows : Rows{}, loaded, residual.rows,
                                                       narrow.rows);
        const Table wanted = norm.apply(has_term ? sums : before);
        EXPECT_TRUE(is_within(rig().read(residual), wanted, 2e-5F)) << width;
        EXPECT_TRUE(is_within(rig().read(narrow), wanted, 8 * rounding_error(type) + 2e-5F)) << width;
      }
    }
  }
}

TEST_P(Encoder, AddsPlacesPoolsAndProjects) {
  const std::vector<int> lengths{1, 2, 9, 40, 3, 3, 7, 8, 17};
  constexpr int kWidth = 136;
  const auto results = [&](Rig& on) {
    Random random(1);
    EncoderOps& ops = on.device().encoder_ops();
    const SomeTexts texts(on, lengths);
    const Tensor rows = on.output(random.table(total_rows(lengths), kWidth, 1), DType::f32);
    const auto positions = on.load_vector(random.table(1, 7 * kWidth, 1), DType::f32);
    const auto types = on.load_vector(random.table(1, 2 * kWidth, 1), DType::f32);
    ops.add_places(*positions, *types, texts.rows.as<BatchRow>(), texts.packed, rows.rows);
    const Tensor pooled = on.output(texts.packed.count, 6 * kWidth, DType::f32);
    for (int kind = 0; kind < 6; ++kind) {
      ops.pool(rows.rows, texts.packed, static_cast<Pooling>(kind), pooled.rows, kind * kWidth);
    }
    std::vector<Table> found{on.read(rows), on.read(pooled)};
    Tensor input = pooled;
    for (int kind = 0; kind < 5; ++kind) {
      const int outputs = kind == 4 ? 1 : 37;
      const HeadLayer layer{on.load_vector(random.table(1, outputs * input.rows.width, 0.1F), DType::f32),
                            kind == 0 ? nullptr : on.load_vector(random.table(1, outputs, 1), DType::f32),
                            static_cast<HeadActivation>(kind), kind == 2};
      const Tensor output = on.output(texts.packed.count, outputs, DType::f32);
      ops.project(input.rows, layer, output.rows);
      found.push_back(on.read(output));
      input = output;
    }
    return found;
  };
  const std::vector<Table> wanted = results(oracle());
  const std::vector<Table> got = results(rig());
  for (std::size_t step = 0; step < got.size(); ++step) EXPECT_TRUE(is_within(got[step], wanted[step], 1e-4F)) << step;
}

}  // namespace
}  // namespace tailrace::ops
