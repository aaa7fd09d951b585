#include "device/wide_attention.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <map>

#include "base/error.h"
#include "device/page_copier.h"
#include "ops/rig.h"
#include "ops/stored.h"

namespace tailrace::ops {
namespace {

/// A sequence's next `rows` tokens, and then rows of NaN as rejected drafts. Sequence -1 is padding.
struct WidePart {
  int sequence = 0;
  int rows = 1;
  int rejected = 0;
};
using WideSteps = std::vector<std::vector<WidePart>>;

struct WideCase {
  std::string name;
  int query_heads = 0;
  int kv_heads = 0;
  int key_dim = 0;
  WideSteps steps;
  bool has_values = false;
  /// Set for a latent layer, with a head's dimensions.
  int latent_dim = 0;
  int plain_dim = 0;
  int value_dim = 0;
  RopePairing pairing = RopePairing::half_split;

  int input_width() const {
    if (latent_dim > 0) return query_heads * (plain_dim + key_dim - latent_dim) + key_dim;
    return (query_heads + kv_heads * (has_values ? 2 : 1)) * key_dim;
  }
  int output_width() const { return query_heads * (latent_dim > 0 ? value_dim : key_dim); }

  std::vector<int> lengths() const {
    std::vector<int> all;
    for (const auto& step : steps) {
      for (const WidePart& part : step) {
        all.resize(std::max<std::size_t>(all.size(), part.sequence + 1));
        if (part.sequence >= 0) all[part.sequence] += part.rows;
      }
    }
    return all;
  }

  WideCase in_one_step() const {
    WideCase whole = *this;
    whole.steps = {{}};
    for (const int length : lengths()) whole.steps[0].push_back({static_cast<int>(whole.steps[0].size()), length});
    return whole;
  }
};

/// Runs a case in the last of the wide layers of a page, over a cache that is full of NaN.
class WideRunner {
 public:
  WideRunner(Rig& rig, const WideCase& spec, DType compute_type, bool is_invariant)
      : rig_(rig),
        spec_(spec),
        type_(rig.device().activation_type(compute_type)),
        rope_(rig.upload_rope(spec.pairing, spec.key_dim - spec.latent_dim)) {
    const int head_dim = spec.key_dim - spec.latent_dim + spec.plain_dim;
    static_cast<WideLayer&>(layer_) = {
        {.layer = 2,
         .column = 1,
         .score_scale = (spec.latent_dim > 0 ? 6 : 2.4F) / std::sqrt(static_cast<float>(head_dim))},
        spec.query_heads,
        spec.kv_heads,
        spec.key_dim,
        spec.latent_dim};
    Random random(1);
    const int normed = spec.latent_dim > 0 ? spec.latent_dim : spec.key_dim;
    for (auto& norm : norms_) norm = rig.load_vector(exact_in_every_type(random.table(1, normed, 1.7F)), DType::f32);
    if (spec.latent_dim > 0) {
      load_latent_weights(random, compute_type);
    } else {
      rope_.rope.norms = {norms_[0].get(), norms_[1].get(), 0.05F, true};
    }

    int pages = 1;
    for (const int length : spec.lengths()) {
      inputs_.push_back(exact_in_every_type(random.table(length, spec.input_width(), 1)));
      pages += ceil_div(length + kMaxDrafts, kPageTokens);
    }
    Needs needs = small_needs(pages * kPageTokens, compute_type);
    needs.sequences = pages + 8;
    needs.draft_rows = kMaxDraftRows;
    needs.attention = {layer_.units_a_head() * spec.kv_heads, 0, 3, spec.key_dim / 2, compute_type,
                       {.batch_invariant = is_invariant}};
    needs.wide_layers = {&layer_};
    if (spec.latent_dim > 0)
      needs.matrices = {{layer_.key_ups[0].get(), needs.rows}, {layer_.value_ups[0].get(), needs.rows}};
    rig.device().reserve(needs);
    cache_ = rig.device().create_cache(needs.attention, pages);

    const std::vector<std::int32_t> order = random.permutation(pages);
    auto next = order.begin();
    for (const Table& input : inputs_) {
      std::vector<std::int32_t>& table = tables_.emplace_back();
      while (std::ssize(table) / 2 < ceil_div(input.rows + kMaxDrafts, kPageTokens)) {
        table.insert(table.end(), {order.back(), *next++});
      }
    }
    const PoolLayout pool = rig.device().create_page_copier(1)->layout_of(*cache_);
    const std::vector poison(pool.page_bytes() * pages, std::byte{0xff});
    rig.device().upload(pool.memory, poison.data(), poison.size());
    const std::unique_ptr<Fence> fence = rig.device().create_fence();
    fence->record();
    fence->wait();
  }

  /// Each sequence's rows, one sequence after another.
  Table run() {
    std::vector<Table> outputs(inputs_.size());
    for (const auto& step : spec_.steps) {
      HostBatch batch;
      batch.page_columns = 2;
      Table rows;
      unsigned widest = 1;
      for (const WidePart& part : step) {
        const int count = part.rows + part.rejected;
        widest = std::max<unsigned>(widest, count);
        if (part.sequence < 0) {
          batch.add(count, 0, {});
          rows.append(Table(count, spec_.input_width(), 1));
          continue;
        }
        const int done = outputs[part.sequence].rows;
        batch.add(count, done + count, tables_[part.sequence], part.sequence % 2 * 9000);
        rows.append(inputs_[part.sequence].slice(done, part.rows));
        rows.append(Table(part.rejected, spec_.input_width(), NAN));
      }
      if (widest <= kMaxDrafts + 1) batch.decode_width = static_cast<int>(std::bit_ceil(widest));
      const Table attended = attend(batch, rows);
      for (std::size_t index = 0; index < step.size(); ++index) {
        const Table own = attended.slice(batch.sequences[index].first_row, step[index].rows);
        if (step[index].sequence >= 0) {
          outputs[step[index].sequence].append(own);
        } else if (own.rows > 0) {
          EXPECT_TRUE(equals(own, Table(own.rows, own.width))) << "padding";
        }
      }
    }
    Table all;
    for (const Table& output : outputs) all.append(output);
    return all;
  }

 private:
  void load_latent_weights(Random& random, DType compute_type) {
    const std::unique_ptr<WeightLoader> loader = rig_.device().create_loader();
    const auto add_heads = [&](int outputs, int inputs) {
      LatentLayer::Matrices matrices;
      for (int head = 0; head < spec_.query_heads; ++head) {
        const auto stored = std::make_shared<StoredMatrix>();
        stored->outputs = outputs;
        stored->inputs = inputs;
        const float amplitude = 1 / std::sqrt(static_cast<float>(spec_.latent_dim));
        stored->weight = store(exact_in_every_type(random.table(outputs, inputs, amplitude)), DType::f16);
        matrices.push_back(loader->add_matrix({{{stored, 0, outputs}}}, compute_type));
      }
      return matrices;
    };
    layer_.norm = {norms_[0], 0.05F};
    layer_.key_ups = add_heads(spec_.latent_dim, spec_.plain_dim);
    layer_.value_ups = add_heads(spec_.value_dim, spec_.latent_dim);
    loader->load({});
  }

  Table attend(const HostBatch& host_batch, const Table& rows) {
    const DeviceBatch uploaded = rig_.upload(host_batch);
    const Batch& batch = uploaded.batch;
    const Tensor output = rig_.output(batch.row_count, spec_.output_width(), type_);
    const Tensor input = rig_.input(rows, type_, batch.row_count);
    WideOps& ops = rig_.device().wide_ops();
    if (spec_.latent_dim == 0) {
      ops.attend(input.rows, batch, *cache_, layer_, rope_.rope, output.rows);
      return rig_.read(output);
    }
    const Tensor latents = rig_.input(rows, batch.row_count % 2 == 0 ? type_ : DType::f32, batch.row_count);
    const Tensor scratch = rig_.output(batch.row_count, layer_.scratch_width(), type_);
    ops.attend_latent({input.rows, latents.rows, scratch.rows}, batch, *cache_, layer_, rope_.rope, output.rows);
    return rig_.read(output);
  }

  Rig& rig_;
  WideCase spec_;
  DType type_;
  DeviceRope rope_;
  LatentLayer layer_;
  std::array<std::shared_ptr<const Vector>, 2> norms_;
  std::vector<Table> inputs_;
  std::vector<std::vector<std::int32_t>> tables_;
  std::unique_ptr<KvCache> cache_;
};

void check_wide(const Target& target, Rig& rig, const WideCase& spec) {
  static std::map<std::string, Table> answers;
  Table& wanted = answers[concat(spec.name, spec.key_dim)];
  if (wanted.rows == 0) wanted = WideRunner(oracle(), spec.in_one_step(), DType::f16, false).run();
  for (const DType type : rig.compute_types()) {
    SCOPED_TRACE(concat(spec.name, ", in ", name_of(type)));
    const Table tolerances(wanted.rows, wanted.width, 12 * target.attention_error(rig.device().activation_type(type)));
    if (target.cuda) {
      EXPECT_TRUE(matches(WideRunner(rig, spec, type, false).run(), wanted, tolerances));
    }
    const Table got = WideRunner(rig, spec, type, true).run();
    EXPECT_TRUE(matches(got, wanted, tolerances)) << "batch-invariant";
    EXPECT_TRUE(equals(got, WideRunner(rig, spec.in_one_step(), type, true).run())) << "against one step";
  }
}

/// Prompts, chunks beside decoding, padding, and drafts that cross a page's edge.
WideSteps mixed_wide_steps() {
  return {{{0, 61}, {1, 130}, {2, 17}},
          {{0, 1}, {-1, 1}, {2, 1}, {1, 37}, {3, 30}},
          {{0, 2, 5}, {1, 1}, {-1, 0}, {2, 3, 1}, {-1, 2}},
          {{0, 1}, {1, 1}, {2, 1}, {3, 1}, {4, 1}},
          {{3, 16}, {0, 4}},
          {{1, 1}},
          {{0, 1, 1}},
          {{0, 1}, {-1, 1}}};
}

TAILRACE_OP_SUITE(WideAttention);

TEST_P(WideAttention, KeysServeAsValues) {
  check_wide(GetParam(), rig(), {"raw keys", 16, 2, GetParam().cuda ? 512 : 64, mixed_wide_steps()});
}

TEST_P(WideAttention, HasValuesOfItsOwn) {
  check_wide(GetParam(), rig(), {"values", 3, 1, GetParam().cuda ? 512 : 48, mixed_wide_steps(), true});
}

TEST_P(WideAttention, ReadsLatents) {
  const RopePairing pairing = RopePairing::interleaved;
  check_wide(GetParam(), rig(),
             GetParam().cuda ? WideCase{"latents", 20, 1, 576, mixed_wide_steps(), false, 512, 192, 256, pairing}
                             : WideCase{"latents", 5, 1, 88, mixed_wide_steps(), false, 72, 24, 40, pairing});
}

TEST_P(WideAttention, SplitsLongAndManySequencesAmongBlocks) {
  if (!GetParam().cuda) GTEST_SKIP() << "Only a GPU splits keys.";
  WideSteps long_steps{{{0, 1300}, {1, 500}}, {{1, 1}, {0, 40}}, {{0, 1}},
                       {{0, 3, 2}, {1, 9}},   {{0, 1}, {1, 1}},  {{0, 1, 1}, {-1, 1}, {2, 1}}};
  WideSteps many_steps(3);
  for (int sequence = 0; sequence < 150; ++sequence) {
    many_steps[0].push_back({sequence, sequence % 50 == 7 ? 300 : 1 + sequence * 7 % 41});
    many_steps[1].push_back({sequence, 1});
    if (sequence < 60) many_steps[2].push_back({sequence, 1 + sequence % 3});
  }
  for (const auto& [name, steps] : {std::pair{"long", long_steps}, {"many", many_steps}}) {
    check_wide(GetParam(), rig(), {name, 8, 2, 512, steps});
    check_wide(GetParam(), rig(), {name, 6, 1, 576, steps, false, 512, 32, 48});
  }
  check_wide(GetParam(), rig(), {"many heads", 80, 1, 576, {{{0, 70}}, {{0, 1}}}, false, 512, 128, 128});
}

}  // namespace
}  // namespace tailrace::ops
