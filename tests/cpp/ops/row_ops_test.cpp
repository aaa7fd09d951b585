#include <algorithm>
#include <array>
#include <cmath>

#include "base/error.h"
#include "ops/rig.h"
#include "ops/stored.h"

// These ops are simple enough to check against their definitions.
namespace tailrace::ops {
namespace {

TAILRACE_OP_SUITE(RowOps);

/// A table that starts after token 0 is that of a rank which is given no embeddings.
void check_embed(Rig& rig, DType stored_type, DType compute_type, int width, int first_token, int own_tokens) {
  constexpr int kVocabulary = 1001;
  constexpr int kPages = 7;
  constexpr std::int32_t kUntouched = -7;
  const RandomMatrix stored({stored_type}, kVocabulary, width, false, 1);
  const auto table = rig.load({{{stored.stored(), first_token, own_tokens}}}, compute_type);
  Random random(width);
  const Table embeddings = random.table(3, width, 1e5F);

  // Only the first column is the history's.
  HostBatch batch;
  batch.page_columns = 3;
  batch.add(1, 65, {5, 0, 1, 2, 1, 6}, 100);
  batch.add_padding();
  batch.add(1, 64, {6, 1, 3});
  batch.add(70, 130, {3, 4, 1, 0, 2, 5, 4, 1, 0});
  std::vector<std::int32_t> tokens;
  for (BatchRow& row : batch.rows) row.token = tokens.emplace_back(random.below(kVocabulary));
  for (const auto& [row, token] : {std::pair{10, first_token - 1},
                                   {11, first_token},
                                   {12, first_token + own_tokens - 1},
                                   {13, first_token + own_tokens}}) {
    batch.rows[row].token = tokens[row] = std::clamp(token, 0, kVocabulary - 1);
  }
  batch.rows[5].token = tokens[5] = first_token;
  batch.rows[5].embedding_row = 2;
  batch.rows[6].embedding_row = 0;

  const auto rows = static_cast<int>(batch.rows.size());
  Table wanted(rows, width);
  std::vector<std::int32_t> wanted_page_tokens(std::size_t{kPages} * kPageTokens, kUntouched);
  const Tensor page_tokens = rig.output(wanted_page_tokens);
  for (int row = 0; row < rows; ++row) {
    const int embedding = batch.rows[row].embedding_row;
    const bool is_own =
        embedding >= 0 ? first_token == 0 : tokens[row] >= first_token && tokens[row] < first_token + own_tokens;
    for (int i = 0; is_own && i < width; ++i) {
      wanted.at(row, i) = embedding >= 0 ? embeddings.at(embedding, i) : stored.weight(tokens[row], i);
    }
    const BatchSequence& sequence = batch.sequences[batch.rows[row].sequence];
    if (sequence.length == 0) continue;
    const int index = sequence.length - (sequence.first_row + sequence.rows - row);
    const int page = batch.pages[std::size_t{3} * (sequence.first_block + index / kPageTokens)];
    wanted_page_tokens[page * kPageTokens + index % kPageTokens] = tokens[row];
  }

  Needs needs = small_needs(rows, compute_type);
  needs.sequences = static_cast<int>(batch.sequences.size());
  rig.device().reserve(needs);
  const Tensor given = rig.input(embeddings, DType::f32);
  const Tensor residual = rig.output(rows, width, DType::f32);
  DeviceBatch uploaded = rig.upload(batch);
  uploaded.batch.page_tokens = page_tokens.as<std::int32_t>();
  if (first_token == 0) uploaded.batch.embeddings = given.rows;
  rig.device().embed(*table, first_token, uploaded.batch, residual.rows);

  const Table got = rig.read(residual);
  const DType type = rig.device().activation_type(compute_type);
  EXPECT_TRUE(matches_rounded(got, wanted, type, type == stored_type || type == DType::f32 ? 0 : 1));
  EXPECT_TRUE(equals(got.slice(5, 2), wanted.slice(5, 2))) << "given embeddings must not be rounded";
  EXPECT_EQ(rig.read_as<std::int32_t>(page_tokens), wanted_page_tokens);
}

TEST_P(RowOps, Embed) {
  for (const DType compute_type : rig().compute_types()) {
    for (const auto& [stored_type, width] : {std::pair{DType::f16, 576}, {DType::bf16, 4096}, {DType::f32, 72}}) {
      SCOPED_TRACE(concat("width ", width, ", stored as ", name_of(stored_type), ", in ", name_of(compute_type)));
      check_embed(rig(), stored_type, compute_type, width, 0, 1001);
    }
  }
}

TEST_P(RowOps, EmbedFromPartOfTheVocabulary) {
  for (const auto& [first_token, tokens] : {std::pair{0, 336}, {336, 336}, {672, 329}}) {
    SCOPED_TRACE(concat("from token ", first_token));
    check_embed(rig(), DType::f16, DType::f16, 576, first_token, tokens);
  }
}

TEST_P(RowOps, GatherRows) {
  rig().device().reserve(small_needs(300, DType::f16));
  Random random(1);
  for (const auto& [rows, width] : {std::pair{1, 8}, {3, 576}, {300, 4096}}) {
    const Table table = random.table(40, width, 1);
    std::vector<std::int32_t> order(rows);
    Table wanted;
    for (std::int32_t& index : order) {
      index = random.below(table.rows);
      wanted.append(table.slice(index, 1));
    }
    const Tensor input = rig().input(table, DType::f32);
    const Tensor indices = rig().input(order);
    const Tensor output = rig().output(rows, width, DType::f32);
    rig().device().gather_rows(input.rows, indices.as<std::int32_t>(), output.rows);
    EXPECT_TRUE(equals(rig().read(output), wanted));
  }
}

TEST_P(RowOps, ScatterRowsLeavesTheOthers) {
  constexpr int kRows = 41;
  rig().device().reserve(small_needs(kRows, DType::f16));
  Random random(1);
  for (const auto& [count, width] : {std::pair{1, 8}, {3, 576}, {kRows, 5120}}) {
    const Table before = random.table(kRows, width, 1);
    const Table given = random.table(count, width, 1);
    std::vector<std::int32_t> order(count);
    for (int row = 0; row < count; ++row) order[row] = (17 * row + 30) % kRows;
    Table wanted;
    for (int row = 0; row < kRows; ++row) {
      const auto source = static_cast<int>(std::ranges::find(order, row) - order.begin());
      wanted.append(source < count ? given.slice(source, 1) : before.slice(row, 1));
    }
    const Tensor input = rig().input(given, DType::f32);
    const Tensor indices = rig().input(order);
    const Tensor output = rig().output(before, DType::f32, kRows);
    rig().device().scatter_rows(input.rows, indices.as<std::int32_t>(), output.rows);
    EXPECT_TRUE(equals(rig().read(output), wanted));
  }
}

/// Calls `check(result, its type)` for each kind of output that `normalize` has.
template <typename Check>
void for_each_normalization(Rig& rig, DType compute_type, const Table& table, const Norm& norm, const Check& check) {
  for (const int rows : {1, 130}) {
    const Tensor input = rig.output(table, DType::f32, rows);
    const DType type = rig.device().activation_type(compute_type);
    for (const Tensor& output :
         {rig.output(rows, table.width, DType::f32), rig.output(rows, table.width, type), input}) {
      SCOPED_TRACE(concat("into ", output.memory == input.memory ? "the input" : name_of(output.rows.type)));
      rig.device().normalize(input.rows, norm, output.rows);
      check(rig.read(output), output.rows.type);
    }
  }
}

TEST_P(RowOps, Norm) {
  Random random(1);
  for (const DType compute_type : rig().compute_types()) {
    rig().device().reserve(small_needs(130, compute_type));
    for (const int width : {8, 72, 576, 4096, 13696}) {
      Table table = random.table(4, width, 1);
      table.at(3, width - 1) = 1e5F;
      for (int i = 0; i < width; ++i) {
        table.at(1, i) *= 1e-3F;
        table.at(2, i) = 0;
      }
      const TableNorm defined(random, width, false);
      const Table wanted = defined.apply(table);
      for_each_normalization(rig(), compute_type, table,
                             rig().load_norm(defined, random.pick({DType::f16, DType::bf16, DType::f32})),
                             [&](const Table& got, DType type) { EXPECT_TRUE(matches_rounded(got, wanted, type, 2)); });
    }
  }
}

TEST_P(RowOps, LayerNorm) {
  Random random(1);
  for (const DType compute_type : rig().compute_types()) {
    rig().device().reserve(small_needs(130, compute_type));
    for (const int width : {64, 72, 768, 3200, 4096, 12800}) {
      // The third row's mean would swamp a variance taken as the mean square less the squared mean.
      constexpr int kLargeMeanRow = 2;
      Table table = random.table(4, width, 1);
      table.at(3, 0) = 1e5F;
      for (int i = 0; i < width; ++i) {
        table.at(1, i) *= 1e-3F;
        table.at(kLargeMeanRow, i) += 300;
      }
      const TableNorm defined(random, width, true);
      const Table wanted = defined.apply(table);
      const Norm norm = rig().load_norm(defined, random.pick({DType::f16, DType::bf16, DType::f32}));
      for_each_normalization(rig(), compute_type, table, norm, [&](const Table& got, DType type) {
        Table tolerances = wanted;
        // Equal terms, as beside the spike, make a float sum's roundings all lean one way.
        for (float& value : tolerances.values) value = (2 * rounding_error(type) + 2e-5F) * (std::fabs(value) + 0.5F);
        for (int i = 0; i < width; ++i) tolerances.at(kLargeMeanRow, i) += 5e-4F;
        EXPECT_TRUE(matches(got, wanted, tolerances));
      });
    }
  }
}

TEST_P(RowOps, NormalizeColumns) {
  Random random(1);
  for (const DType compute_type : rig().compute_types()) {
    rig().device().reserve(small_needs(130, compute_type));
    const DType type = rig().device().activation_type(compute_type);
    for (const auto& [width, first, columns] :
         {std::array{8, 0, 8}, {200, 8, 72}, {384, 256, 128}, {9600, 3200, 3200}}) {
      // The squares overflow fp16.
      const Table table = exact_in_every_type(random.table(7, width, 1000));
      const TableNorm defined(random, columns, false);
      const Norm norm = rig().load_norm(defined, DType::bf16);
      for (const int count : {1, 130}) {
        const Tensor rows = rig().output(table, type, count);
        rig().device().normalize_columns(rows.rows, first, columns, norm);
        EXPECT_TRUE(matches_rounded(rig().read(rows), defined.apply(table, first), type, 3)) << name_of(type);
      }
    }
  }
}

TEST_P(RowOps, FillRows) {
  rig().device().reserve(small_needs(130, DType::f16));
  Random random(1);
  for (const auto& [count, width] : {std::pair{1, 8}, {3, 200}, {130, 4096}}) {
    const Table values = exact_in_every_type(random.table(1, width, 2));
    const auto vector = rig().load_vector(values, DType::bf16);
    const Tensor rows = rig().output(count, width, DType::f32);
    rig().device().fill_rows(*vector, rows.rows);
    EXPECT_TRUE(equals(rig().read(rows), values));
  }
}

TEST_P(RowOps, LoaderReportsItsCostAndProgress) {
  const RandomMatrix stored({DType::f16, 128}, 256, 512, true, 1);
  const auto loader_of_matrix = [&] {
    std::unique_ptr<WeightLoader> loader = rig().device().create_loader();
    return std::pair{loader->add_matrix({{{stored.stored(), 0, 256}}}, DType::f16), std::move(loader)};
  };
  const auto [matrix, loader] = loader_of_matrix();
  const std::uint64_t weight_bytes = stored.stored()->weight.bytes();
  EXPECT_GE(loader->device_bytes(), weight_bytes);
  loader->load([&](std::uint64_t read, std::uint64_t in_all) {
    EXPECT_LE(read, in_all);
    EXPECT_GE(in_all, weight_bytes);
  });
  const auto interrupt = [](std::uint64_t, std::uint64_t) { throw std::range_error("interrupted"); };
  EXPECT_THROW(loader_of_matrix().second->load(interrupt), std::range_error);
}

TEST_P(RowOps, ImpossibleAllocationThrows) {
  EXPECT_THROW(rig().device().allocate(std::size_t{1} << 46U), OutOfMemoryError);
  const Table table(1, 8, 2);
  EXPECT_TRUE(equals(rig().read(rig().output(table, DType::f32)), table)) << "the device must still work";
}

}  // namespace
}  // namespace tailrace::ops
