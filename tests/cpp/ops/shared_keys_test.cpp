// Cascade attention: its plans, and its results beside the plain op's.
#include "cuda/sizes/shared_keys.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "base/error.h"
#include "cuda/sizes/attention_plan.h"
#include "device/drafting.h"
#include "ops/rig.h"

namespace tailrace::ops {
namespace {

/// Sequences whose prefixes form a tree, and the prompts that fill their pages.
struct PrefixTree {
  /// Each of `pages` is the pages that a level adds, and each node has `fanout` children. One sequence shares nothing.
  PrefixTree(Random& random, const std::vector<int>& pages, int fanout, int sequences, int width) {
    std::map<std::vector<int>, std::vector<std::int32_t>> nodes;
    decoding.decode_width = width;
    for (int index = 0; index < sequences; ++index) {
      if (index == 3) decoding.add_padding();
      std::vector<int> path;
      std::vector<std::int32_t> table;
      const int depth = index == 1 ? 0 : 1 + random.below(static_cast<int>(pages.size()));
      for (int level = 0; level < depth; ++level) {
        path.push_back(level == 0 ? 0 : random.below(fanout));
        if (!nodes.contains(path)) nodes[path] = extended(table, pages[level] * kPageTokens, 0);
        table = nodes[path];
      }
      const int own = random.pick({0, 1, 63, 64, 150});
      const int rows = 1 + random.below(width);
      const int length = static_cast<int>(table.size()) * kPageTokens + own + rows;
      decoding.add(rows, length, extended(table, own, rows));
    }
  }

  std::vector<std::int32_t> extended(std::vector<std::int32_t> table, int tokens, int spare) {
    const int length = static_cast<int>(table.size()) * kPageTokens + tokens;
    while (std::ssize(table) * kPageTokens < length + spare) table.push_back(page_count++);
    if (tokens > 0) prompts.add(tokens, length, table);
    return table;
  }

  Batch on_host() const {
    const int count = static_cast<int>(decoding.sequences.size());
    Batch batch{static_cast<int>(decoding.rows.size()),
                count,
                count,
                decoding.rows.data(),
                decoding.sequences.data(),
                decoding.pages.data(),
                nullptr,
                {}};
    batch.decode_width = decoding.decode_width;
    return batch;
  }

  HostBatch prompts;
  HostBatch decoding;
  int page_count = 0;
};

constexpr cuda::GpuLimits kH100{.multiprocessors = 132, .hopper = true};
constexpr std::array kOneLayer{PagedLayer{}};

cuda::SharedKeys shared_keys_of(const PrefixTree& tree, const AttentionShape& shape, const cuda::GpuLimits& gpu = kH100,
                                const PagedLayer& layer = {}) {
  const Batch batch = tree.on_host();
  return cuda::find_shared_keys(gpu, shape, cuda::SharedKeysRoom::of(gpu, shape, batch.row_count), batch, {&layer, 1});
}

TEST(SharedKeysPlan, EachQueryMeetsItsOwnFirstPagesOnceAndInOrder) {
  int planned = 0;
  for (int seed = 0; seed < 60; ++seed) {
    Random random(seed);
    const int group = random.pick({1, 4, 7});
    const AttentionShape shape{1, 4 * group, 4, random.pick({128, 256})};
    const cuda::GpuLimits gpu{.multiprocessors = random.pick({3, 58, 132}), .hopper = seed % 2 == 0};
    std::vector<int> levels(1 + random.below(6));
    for (int& pages : levels) pages = random.pick({1, 9, 70});
    const PrefixTree tree(random, levels, 1 + random.below(5), random.pick({5, 40, 300}), random.pick({1, 4}));
    const Batch batch = tree.on_host();
    const cuda::SharedKeys keys = shared_keys_of(tree, shape, gpu);
    if (keys.tiles.empty()) continue;
    ++planned;
    std::vector<cuda::SharedStart> met(std::size_t{1} * batch.row_count * group);
    for (const cuda::SharedTile& tile : keys.tiles) {
      ASSERT_LE(tile.queries, cuda::prefill_tile_queries(gpu, shape));
      for (int query = tile.first_query; query < tile.first_query + tile.queries; ++query) {
        const int row = keys.readers.at(tile.first_reader + query / group);
        cuda::SharedStart& own = met[row * group + query % group];
        const std::int32_t* wanted = batch.pages + batch.sequences[batch.rows[row].sequence].first_block + own.pages;
        ASSERT_TRUE(std::equal(wanted, wanted + tile.pages, batch.pages + tile.first_block)) << seed;
        ASSERT_EQ(tile.partial, own.partials++) << seed;
        own.pages += tile.pages;
      }
    }
    int partial_rows = 0;
    for (int query = 0; query < std::ssize(met); ++query) {
      const int index = batch.rows[query / group].sequence;
      const BatchSequence& sequence = batch.sequences[index];
      ASSERT_EQ(std::pair(met[query].pages, met[query].partials),
                std::pair(keys.starts[index].pages, keys.starts[index].partials));
      ASSERT_LE(met[query].pages * kPageTokens, std::max(sequence.length - sequence.rows, 0));
      partial_rows += query % group == 0 ? met[query].partials : 0;
    }
    const auto room = cuda::SharedKeysRoom::of(gpu, shape, batch.row_count);
    EXPECT_LE(std::max<int>(partial_rows, keys.readers.size()), room.rows);
    EXPECT_LE(std::ssize(keys.tiles), room.tiles);
  }
  EXPECT_GT(planned, 25);
}

TEST(SharedKeysPlan, ItIsUsedOnlyWhereItPays) {
  Random random(1);
  AttentionShape shape{32, 32, 8, 128};
  const PrefixTree agents(random, {187}, 1, 33, 1);
  const cuda::SharedKeys keys = shared_keys_of(agents, shape);
  EXPECT_EQ(keys.tiles.size(), 16U) << "one block for each multiprocessor";
  EXPECT_EQ(keys.starts.front().pages, 187);
  EXPECT_TRUE(shared_keys_of(PrefixTree(random, {2}, 1, 33, 1), shape).tiles.empty()) << "a short system prompt";
  EXPECT_TRUE(shared_keys_of(PrefixTree(random, {187}, 1, 3, 1), shape).tiles.empty()) << "two sequences";
  EXPECT_TRUE(shared_keys_of(agents, shape, kH100, {.window = 4096}).tiles.empty());
  shape.numerics.batch_invariant = true;
  EXPECT_TRUE(shared_keys_of(agents, shape).tiles.empty());
}

struct CascadeCase {
  int group;
  int head_dim;
  int bits;
  int width;
  bool head_norms;
};

/// The decoding step's outputs, and its count of shared tiles.
std::pair<Table, int> attend_tree(Rig& rig, const PrefixTree& tree, const CascadeCase& spec, DType compute_type) {
  const AttentionShape shape{1, 2 * spec.group, 2, spec.head_dim, compute_type, {.cache_bits = spec.bits}};
  const DType type = rig.device().activation_type(compute_type);
  Needs needs = small_needs(static_cast<int>(tree.prompts.rows.size()), compute_type);
  needs.attention = shape;
  needs.sequences = static_cast<int>(std::max(tree.prompts.sequences.size(), tree.decoding.sequences.size()));
  needs.draft_rows = kMaxDraftRows;
  rig.device().reserve(needs);
  const auto cache = rig.device().create_cache(shape, tree.page_count);
  Random random(2);
  const auto norm = rig.load_vector(exact_in_every_type(random.table(1, spec.head_dim, 2)), DType::f32);
  // Unturned, devices round to a quantised cache from the very same numbers.
  const DeviceRope turning = rig.upload_rope(RopePairing::half_split, 64);
  Rope rope = spec.bits == 16 ? turning.rope : Rope{};
  if (spec.head_norms) rope.norms = {norm.get(), norm.get(), 0.25F};
  const std::array windows{0};

  DeviceBatch prompts = rig.upload(tree.prompts);
  prompts.batch.decode_count = 0;
  const Table keys_and_values = random.table(prompts.batch.row_count, 4 * spec.head_dim, 2);
  const Tensor written = rig.input(exact_in_every_type(keys_and_values), type);
  rig.device().plan_attention(prompts.batch, *cache, rope, windows);
  rig.device().draft_ops().write_cache(written.rows, prompts.batch, *cache, {}, rope);

  DeviceBatch step = rig.upload(tree.decoding);
  const Tensor qkv = rig.input(exact_in_every_type(random.table(step.batch.row_count, shape.qkv_width(), 4)), type);
  const Tensor output = rig.output(step.batch.row_count, shape.output_width(), type);
  step.batch.shared_tiles = rig.device().plan_shared_keys(tree.on_host(), *cache, kOneLayer);
  rig.device().plan_attention(step.batch, *cache, rope, windows);
  rig.device().attend_paged(qkv.rows, step.batch, *cache, {}, rope, output.rows);
  return {rig.read(output), step.batch.shared_tiles};
}

TAILRACE_OP_SUITE(Cascade);

TEST_P(Cascade, MatchesThePlainOp) {
  if (!GetParam().cuda) GTEST_SKIP() << "A CPU reads each sequence's keys by themselves.";
  for (const CascadeCase& spec : {CascadeCase{4, 128, 16, 1, false},
                                  {3, 64, 16, 4, true},
                                  {2, 256, 16, 2, true},
                                  {4, 128, 8, 2, false},
                                  {1, 128, 4, 1, false}}) {
    Random random(spec.head_dim);
    const PrefixTree tree(random, {27, 1, 21}, 2, 70, spec.width);
    const DType type = spec.width == 1 ? DType::f16 : DType::bf16;
    const auto [got, tiles] = attend_tree(rig(), tree, spec, type);
    const Table wanted = attend_tree(oracle(), tree, spec, type).first;
    SCOPED_TRACE(concat("heads of ", spec.head_dim, ", ", spec.bits, " bits"));
    EXPECT_GT(tiles, 0);
    EXPECT_TRUE(matches(got, wanted, Table(got.rows, got.width, 32 * rounding_error(type))));
  }
}

}  // namespace
}  // namespace tailrace::ops
