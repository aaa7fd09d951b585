#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <map>
#include <numeric>
#include <span>
#include <utility>

#include "base/error.h"
#include "device/drafting.h"
#include "ops/rig.h"

namespace tailrace::ops {
namespace {

/// A sequence's next `rows` tokens.
struct Part {
  int sequence = 0;
  int rows = 1;
  /// Rows of NaN follow, as rejected drafts, whose places the next step takes.
  int rejected = 0;

  int all_rows() const { return rows + rejected; }
};
using Step = std::vector<Part>;
constexpr Part kPadding{-1, 1};

struct AttentionCase {
  std::string name;
  AttentionShape shape;
  RopePairing pairing = RopePairing::half_split;
  int rope_dimensions = 0;
  bool stretched = false;
  std::vector<Step> steps;
  float rope_amplitude = 1;
  bool three_axes = false;
  bool head_norms = false;
  /// Every position is zero. Nothing turns, so devices round to a quantised cache from the very same numbers.
  bool still = false;
  int window = 0;
  /// Empty for one page table, whose layers all have `window`. Those of one column have one window.
  std::vector<PagedLayer> mixed_layers = {};
  int layer_without_rope = -1;
  /// A step whose parts are all short enough decodes them.
  bool has_drafts = false;
  /// The other steps only write to the cache, and give zeros.
  bool skips_prompts = false;
  bool has_sinks = false;
  /// Its own scale, norms on values, a second RoPE in odd layers, and the images of kImages.
  bool is_like_gemma = false;

  std::vector<PagedLayer> layers() const {
    std::vector<PagedLayer> all = mixed_layers;
    for (int layer = 0; mixed_layers.empty() && layer < shape.layers; ++layer) all.push_back({layer, 1, window});
    return all;
  }
};

/// Runs of tokens that no step of `deep_steps` divides.
constexpr auto kImages = std::to_array<RowSpan>({{10, 50}, {61, 59}, {205, 63}, {280, 140}});

/// One table for each layer and sequence, with a row for each token.
using PerSequence = std::vector<std::vector<Table>>;

/// Queries and keys are uniform in this range, and values in [-1, 1]. Scores then deviate by 2.4, which is sharp.
constexpr float kAmplitude = 2.7F;

std::vector<int> final_lengths(const std::vector<Step>& steps, int spare = 0) {
  std::vector<int> lengths;
  for (const Step& step : steps) {
    for (const Part& part : step) {
      if (part.sequence < 0) continue;
      lengths.resize(std::max<std::size_t>(lengths.size(), part.sequence + 1), spare);
      lengths[part.sequence] += part.rows;
    }
  }
  return lengths;
}

PerSequence random_qkv(const AttentionCase& spec) {
  const AttentionShape& shape = spec.shape;
  Random random(shape.qkv_width());
  PerSequence qkv(spec.layers().size());
  for (std::vector<Table>& layer : qkv) {
    for (const int length : final_lengths(spec.steps)) {
      Table table = random.table(length, shape.qkv_width(), 1);
      for (int row = 0; row < length; ++row) {
        for (int i = 0; i < (shape.query_heads + shape.kv_heads) * shape.head_dim; ++i) table.at(row, i) *= kAmplitude;
      }
      layer.push_back(exact_in_every_type(std::move(table)));
    }
  }
  return qkv;
}

/// Runs steps of one case over a fresh cache, whose first `skipped_pages` stay unused. Its last page is always used.
/// The history column, and every entry behind a window, name a page that no sequence has.
class Runner {
 public:
  Runner(Rig& rig, const AttentionCase& spec, const std::vector<Step>& steps, DType compute_type, int skipped_pages = 0)
      : rig_(rig),
        spec_(spec),
        steps_(steps),
        layers_(spec.layers()),
        type_(rig.device().activation_type(compute_type)),
        rope_(rig.upload_rope(spec.pairing, spec.rope_dimensions)) {
    for (const PagedLayer& layer : layers_) {
      columns_ = std::max(columns_, layer.column + 1);
      windows_.resize(std::max<std::size_t>(windows_.size(), layer.group + 1));
      windows_[layer.group] = layer.window;
    }
    Needs needs = small_needs(kPoisonPages * kPageTokens, compute_type);
    needs.attention = spec.shape;
    needs.attention.compute_type = compute_type;
    needs.sequences = kPoisonPages;
    needs.cache_groups = static_cast<int>(windows_.size());
    for (const Step& step : steps) {
      const auto add_rows = [](int rows, const Part& part) { return rows + part.all_rows(); };
      needs.rows = std::max(needs.rows, std::accumulate(step.begin(), step.end(), 0, add_rows));
      needs.sequences = std::max(needs.sequences, static_cast<int>(step.size()));
    }
    needs.draft_rows = spec.has_drafts ? kMaxDraftRows : 0;
    needs.has_second_rope = spec.is_like_gemma;
    rig.device().reserve(needs);
    add_rope_options();

    const std::vector<int> lengths = final_lengths(steps, spec.has_drafts ? kMaxDrafts : 0);
    int pages = 2;
    for (const int length : lengths) pages += ceil_div(length, kPageTokens) * (columns_ - 1);
    cache_ = rig.device().create_cache(needs.attention, skipped_pages + pages);
    std::vector<std::int32_t> order = Random(steps.size()).permutation(pages);
    std::iter_swap(order.begin(), std::ranges::max_element(order));
    for (std::int32_t& page : order) page += skipped_pages;
    stray_page_ = order.back();
    auto next = order.begin();
    for (const int length : lengths) {
      std::vector<std::int32_t>& table = pages_.emplace_back();
      for (int entry = 0; entry < ceil_div(length, kPageTokens) * columns_; ++entry) {
        table.push_back(entry % columns_ == 0 ? stray_page_ : *next++);
      }
    }
  }

  /// Fills every page with NaN, as a failed request may leave it.
  void poison_cache() {
    for (int first = 0; first < cache_->pages(); first += kPoisonPages) {
      HostBatch batch;
      batch.page_columns = columns_;
      for (int page = first; page < std::min(first + kPoisonPages, cache_->pages()); ++page) {
        batch.add(kPageTokens, kPageTokens, std::vector(columns_, page));
      }
      attend(batch, [&](int /*layer*/) { return Table(1, spec_.shape.qkv_width(), NAN); });
    }
  }

  PerSequence run(const PerSequence& qkv) {
    PerSequence outputs(qkv.size(), std::vector<Table>(pages_.size()));
    for (const Step& step : steps_) {
      const auto done = [&](const Part& part) { return outputs[0][part.sequence].rows; };
      HostBatch batch;
      batch.page_columns = columns_;
      for (const Part& part : step) add_part(batch, part, part.sequence < 0 ? 0 : done(part));
      const auto widest = static_cast<unsigned>(std::ranges::max(step, {}, &Part::all_rows).all_rows());
      if (spec_.has_drafts && widest <= kMaxDrafts + 1) batch.decode_width = static_cast<int>(std::bit_ceil(widest));
      const std::vector<Table> attended = attend(batch, [&](int layer) {
        Table rows;
        for (const Part& part : step) {
          rows.append(part.sequence < 0 ? Table(part.rows, spec_.shape.qkv_width(), 1)
                                        : qkv[layer][part.sequence].slice(done(part), part.rows));
          rows.append(Table(part.rejected, spec_.shape.qkv_width(), NAN));
        }
        return rows;
      });
      for (std::size_t layer = 0; layer < qkv.size(); ++layer) {
        for (std::size_t index = 0; index < step.size(); ++index) {
          const Table rows = attended[layer].slice(batch.sequences[index].first_row, step[index].rows);
          if (step[index].sequence >= 0) {
            outputs[layer][step[index].sequence].append(rows);
          } else if (rows.rows > 0) {
            EXPECT_TRUE(equals(rows, Table(rows.rows, rows.width))) << "padding at place " << index;
          }
        }
      }
    }
    return outputs;
  }

 private:
  static constexpr int kPoisonPages = 8;

  void add_rope_options() {
    Random random(2);
    rope_.rope.amplitude = spec_.rope_amplitude;
    if (spec_.three_axes) {
      std::vector<std::int32_t> axes(spec_.rope_dimensions / 2);
      for (std::int32_t& axis : axes) axis = random.below(3);
      axes_ = rig_.input(axes);
      rope_.rope.axes = axes_.as<std::int32_t>();
    }
    for (int index = 0; spec_.head_norms && index < 2 * std::ssize(layers_); ++index) {
      const Table weights = exact_in_every_type(random.table(1, spec_.shape.head_dim, kAmplitude));
      norms_.push_back(rig_.load_vector(weights, DType::f32));
    }
    if (spec_.has_sinks) sinks_ = rig_.load_vector(random.table(1, spec_.shape.query_heads, 8), DType::f32);
    for (PagedLayer& layer : layers_) {
      layer.sinks = sinks_.get();
      layer.sees_whole_images = spec_.is_like_gemma;
      if (spec_.is_like_gemma) layer.score_scale = 0.7F / std::sqrt(static_cast<float>(spec_.shape.head_dim));
    }
    if (!spec_.is_like_gemma) return;
    second_rope_ = rig_.upload_rope(spec_.pairing, spec_.rope_dimensions / 2);
    second_rope_.rope.is_second = true;
  }

  Rope rope_of(std::size_t layer) const {
    Rope rope = std::cmp_equal(layer, spec_.layer_without_rope) ? Rope{} : rope_.rope;
    if (spec_.is_like_gemma && layer % 2 == 1) rope = second_rope_.rope;
    // An epsilon large enough to show.
    if (spec_.head_norms)
      rope.norms = {norms_[2 * layer].get(), norms_[2 * layer + 1].get(), 0.25F, spec_.is_like_gemma};
    return rope;
  }

  void add_part(HostBatch& batch, const Part& part, int done) const {
    if (part.sequence < 0) return batch.add(part.rows, 0, {});
    // Stretched angles stay small, since at a large one a last-place difference in exp2 would show.
    const int first_position = part.sequence % 3 * (spec_.stretched ? 20 : 15000);
    std::vector<std::int32_t> table = pages_[part.sequence];
    for (const PagedLayer& layer : layers_) {
      for (int block = 0; layer.window > 0 && (block + 1) * kPageTokens + layer.window <= done + 1; ++block) {
        table[block * columns_ + layer.column] = stray_page_;
      }
    }
    batch.add(part.all_rows(), done + part.all_rows(), table, first_position);
    if (spec_.stretched) batch.sequences.back().rope_log2_stretch = 0.7F * static_cast<float>(part.sequence % 4);
    for (BatchRow& row : std::span(batch.rows).last(part.all_rows())) {
      row.height_offset = row.position % 7;
      row.width_offset = row.position % 11 - 3;
      for (const RowSpan image : kImages) {
        const int token = row.position - first_position;
        if (token >= image.first && token < image.end()) row.sees_ahead = image.end() - 1 - token;
      }
      if (spec_.still) row.position = 0;
    }
  }

  Table without_queries(const Table& qkv) const {
    const int first = spec_.shape.output_width();
    Table rest(qkv.rows, qkv.width - first);
    for (int row = 0; row < qkv.rows; ++row) std::copy_n(&qkv.at(row, first), rest.width, &rest.at(row, 0));
    return rest;
  }

  template <typename QkvOfLayer>
  std::vector<Table> attend(const HostBatch& host_batch, const QkvOfLayer& qkv_of) {
    const DeviceBatch uploaded = rig_.upload(host_batch);
    const Batch& batch = uploaded.batch;
    rig_.device().plan_attention(batch, *cache_, rope_.rope, windows_);
    if (spec_.is_like_gemma) rig_.device().plan_second_rope(batch, *cache_, second_rope_.rope);
    std::vector<Table> outputs;
    for (int layer = 0; layer < std::ssize(layers_); ++layer) {
      if (spec_.skips_prompts && batch.decode_count == 0) {
        const Tensor rows = rig_.input(without_queries(qkv_of(layer)), type_, batch.row_count);
        rig_.device().draft_ops().write_cache(rows.rows, batch, *cache_, layers_[layer], rope_of(layer));
        outputs.emplace_back(batch.row_count, spec_.shape.output_width());
        continue;
      }
      const Tensor qkv = rig_.input(qkv_of(layer), type_, batch.row_count);
      const Tensor output = rig_.output(batch.row_count, spec_.shape.output_width(), type_);
      rig_.device().attend_paged(qkv.rows, batch, *cache_, layers_[layer], rope_of(layer), output.rows);
      outputs.push_back(rig_.read(output));
    }
    return outputs;
  }

  Rig& rig_;
  const AttentionCase& spec_;
  std::vector<Step> steps_;
  std::vector<PagedLayer> layers_;
  std::vector<int> windows_;
  int columns_ = 0;
  std::int32_t stray_page_ = 0;
  DType type_;
  DeviceRope rope_;
  DeviceRope second_rope_;
  std::shared_ptr<const Vector> sinks_;
  Tensor axes_;
  std::vector<std::shared_ptr<const Vector>> norms_;
  std::unique_ptr<KvCache> cache_;
  std::vector<std::vector<std::int32_t>> pages_;
};

/// Every sequence whole, in one step.
std::vector<Step> in_one_step(const AttentionCase& spec) {
  Step step;
  for (const int length : final_lengths(spec.steps)) step.push_back({static_cast<int>(step.size()), length});
  return {step};
}

template <typename Compare>
void expect_each(const PerSequence& got, const PerSequence& wanted, const char* what, const Compare& compare) {
  for (std::size_t layer = 0; layer < got.size(); ++layer) {
    std::string failed;
    for (std::size_t sequence = 0; sequence < got[layer].size(); ++sequence) {
      const testing::AssertionResult result = compare(got[layer][sequence], wanted[layer][sequence]);
      if (result) continue;
      if (failed.empty()) ADD_FAILURE() << "sequence " << sequence << " (a row is a token): " << result.message();
      failed += concat(' ', sequence);
    }
    ASSERT_TRUE(failed.empty()) << what << " in layer " << layer << ", sequences" << failed;
  }
}

std::string describe(const AttentionCase& spec) {
  const AttentionShape& shape = spec.shape;
  return concat(spec.name, ": ", shape.query_heads, " query and ", shape.kv_heads, " KV heads of ", shape.head_dim,
                ", ", spec.rope_dimensions, spec.pairing == RopePairing::half_split ? " half-split" : " interleaved",
                " RoPE dimensions", spec.stretched ? ", stretched" : "", ", window ", spec.window, ", ",
                shape.numerics.cache_bits, " bits");
}

/// The plain path's answer, in one step. Each of mixed layers runs as a model of its own.
const PerSequence& wanted_of(const AttentionCase& spec, const PerSequence& qkv, DType compute_type) {
  // The type matters only to a quantised cache's scales.
  if (spec.shape.numerics.cache_bits == 16) compute_type = DType::f16;
  static std::map<std::string, PerSequence> answers;
  PerSequence& wanted = answers[concat(describe(spec), name_of(compute_type))];
  if (!wanted.empty()) return wanted;
  if (spec.mixed_layers.empty()) wanted = Runner(oracle(), spec, in_one_step(spec), compute_type).run(qkv);
  for (int layer = 0; layer < std::ssize(spec.mixed_layers); ++layer) {
    AttentionCase alone = spec;
    alone.shape.layers = 1;
    alone.window = spec.mixed_layers[layer].window;
    alone.mixed_layers.clear();
    if (std::exchange(alone.layer_without_rope, -1) == layer) alone.rope_dimensions = 0;
    wanted.push_back(Runner(oracle(), alone, in_one_step(alone), compute_type).run({qkv[layer]}).front());
  }
  return wanted;
}

auto within(float tolerance) {
  return [=](const Table& left, const Table& right) {
    return matches(left, right, Table(right.rows, right.width, tolerance));
  };
}

/// `slack` is added to the tolerance.
void check_attention(const Target& target, Rig& rig, const AttentionCase& spec, float slack = 0) {
  const PerSequence qkv = random_qkv(spec);
  for (const DType compute_type : rig.compute_types()) {
    SCOPED_TRACE(concat(describe(spec), ", in ", name_of(compute_type)));
    Runner runner(rig, spec, spec.steps, compute_type);
    runner.poison_cache();
    const PerSequence got = runner.run(qkv);
    // Rounding the turned queries and keys moves a score in proportion to the scores' deviation. The weights and the
    // output are rounded once each.
    const float score_deviation = kAmplitude * kAmplitude / 3 * spec.rope_amplitude * spec.rope_amplitude;
    const float tolerance =
        (4 * score_deviation + 2) * target.attention_error(rig.device().activation_type(compute_type));
    expect_each(got, wanted_of(spec, qkv, compute_type), "differs from the plain path", within(tolerance + slack));
    if (target.cuda) {
      expect_each(runner.run(qkv), got, "differs when run again", equals);
      if (!spec.shape.numerics.batch_invariant) continue;
      expect_each(Runner(rig, spec, in_one_step(spec), compute_type).run(qkv), got, "differs when unchunked", equals);
    } else if (!target.is_plain()) {
      Rig other = rig_with_other_threads(target);
      expect_each(Runner(other, spec, in_one_step(spec), compute_type).run(qkv), got, "differs when unchunked", equals);
    }
  }
}

/// Prefill, decode and both at once, with lengths on each side of the pages' edges.
std::vector<Step> mixed_steps() {
  return {{{0, 63}, {1, 64}, {2, 65}, {3, 1}, {4, 127}, {5, 2}},
          {{0}, {1}, kPadding, {2}, {3}, {4}, {5}, kPadding},
          {{4}, {0}, {6}, {1, 63}, {2, 1}, {3, 131}, {7, 17}},
          {{5, 33}},
          {{7}, {6}, {5}, {4}, {3}, {2}, {1}, {0}},
          {{3}}};
}

TAILRACE_OP_SUITE(Attention);

void check_group_sizes(const Target& target, Rig& rig, int head_dim) {
  for (const int group : {1, 2, 3, 4, 7, 8, 9, 16, 17, 32}) {
    const int kv_heads = group < 4 ? 3 : group < 17 ? 2 : 1;
    const AttentionShape shape{1, group * kv_heads, kv_heads, head_dim};
    check_attention(target, rig, {"mixed", shape, RopePairing::half_split, head_dim, false, mixed_steps()});
  }
}

TEST_P(Attention, GroupSizesWithHeadsOf64) { check_group_sizes(GetParam(), rig(), 64); }
TEST_P(Attention, GroupSizesWithHeadsOf128) { check_group_sizes(GetParam(), rig(), 128); }

TEST_P(Attention, RopeVariantsOverSeveralLayers) {
  for (const int head_dim : {64, 128}) {
    for (const RopePairing pairing : {RopePairing::half_split, RopePairing::interleaved}) {
      const AttentionShape shape{3, 4, 2, head_dim};
      check_attention(GetParam(), rig(), {"layers", shape, pairing, head_dim / 2, false, mixed_steps()});
      check_attention(GetParam(), rig(), {"layers", shape, pairing, head_dim, true, mixed_steps()});
    }
  }
  check_attention(GetParam(), rig(), {"mixed", {1, 2, 1, 128}, RopePairing::half_split, 32, true, mixed_steps()});
}

TEST_P(Attention, OddHeadSizes) {
  if (GetParam().cuda) GTEST_SKIP() << "GPUs run heads of 64, 128 and 256.";
  for (const int head_dim : {2, 16, 20, 80, 256}) {
    if (kIsEmulated && head_dim != 20) continue;
    check_attention(GetParam(), rig(),
                    {"mixed", {2, 6, 2, head_dim}, RopePairing::half_split, head_dim, false, mixed_steps()});
  }
}

std::vector<Step> long_steps() {
  std::vector<Step> steps{{{0, 1500}, {1, 5}}, {{1}, {0, 1025}, {2, 300}}, {{0, 530}, {3, 64}}};
  // The long one decodes across a page's edge at 3,072, alone and in company.
  for (int step = 0; step < 12; ++step) {
    steps.push_back({{0}});
    steps.push_back({{1}, {0}, {2}, {3}, kPadding});
  }
  steps.push_back({{0}, {1, 70}});
  return steps;
}

TEST_P(Attention, LongSequenceAmongShortOnes) {
  const std::vector<Step> steps = long_steps();
  check_attention(GetParam(), rig(), {"long", {1, 2, 1, 64}, RopePairing::half_split, 64, false, steps});
  if (GetParam().cuda) {
    check_attention(GetParam(), rig(), {"long", {1, 8, 2, 128}, RopePairing::half_split, 128, false, steps});
    check_attention(GetParam(), rig(), {"long", {1, 17, 1, 64}, RopePairing::interleaved, 32, false, steps});
  }
}

TEST_P(Attention, ManySequences) {
  constexpr int kSequences = 300;
  Random random(1);
  std::vector<Step> steps(3);
  for (int sequence = 0; sequence < kSequences; ++sequence) {
    steps[0].push_back({sequence, 1 + random.below(sequence % 50 == 7 ? 400 : 20)});
    steps[1].push_back({sequence});
    steps[2].push_back({sequence, sequence < kSequences / 2 ? 1 : 3});
  }
  check_attention(GetParam(), rig(), {"many", {1, 4, 2, 64}, RopePairing::half_split, 64, false, steps});
}

AttentionCase with_window(AttentionCase spec, int window) {
  spec.window = window;
  return spec;
}

AttentionCase mixed_case(const std::string& name, const AttentionShape& shape, int window = 0) {
  return with_window({name, shape, RopePairing::half_split, shape.head_dim, false, mixed_steps()}, window);
}

TEST_P(Attention, Windows) {
  for (const int window : {1, 17, 64, 65, 100}) {
    const AttentionShape shape{1, 6, 2, window % 2 == 0 ? 64 : 128};
    check_attention(GetParam(), rig(), mixed_case("mixed", shape, window));
  }
  for (const int window : {200, 700}) {
    if (window == 700 && !GetParam().cuda) continue;
    const AttentionShape shape{1, 2, 1, 64};
    check_attention(GetParam(), rig(),
                    with_window({"long", shape, RopePairing::half_split, 64, false, long_steps()}, window));
  }
}

/// Decode rows and chunks of prompts that have whole pages behind them, one with its window of 64 at a page's edge.
std::vector<Step> deep_steps() {
  return {{{0, 200}, {1, 130}, {2, 5}, {3, 127}},
          {{0}, {1}, kPadding, {2}, {3}},
          {{2}, {3}, {0, 70}, {1, 140}},
          {{1, 3}, {0, 150}},
          {{3}, {2}, {1}, {0}}};
}

TEST_P(Attention, LayersWithTheirOwnColumnsWindowsAndRope) {
  for (const auto& [head_dim, first, second, bits] :
       {std::array{128, 0, 64, 16}, {64, 100, 17, 16}, {128, 0, 70, 8}, {64, 64, 0, 4}}) {
    AttentionCase spec =
        mixed_case(concat("windows ", first, " and ", second), {2, 4, 2, head_dim, DType::f16, {bits}});
    spec.steps = deep_steps();
    spec.pairing = head_dim == 64 ? RopePairing::interleaved : RopePairing::half_split;
    spec.mixed_layers = {{0, 2, second, 1}, {0, 1, first, 0}, {1, 2, second, 1}, {1, 1, first, 0}, {1, 3, second, 1}};
    spec.layer_without_rope = head_dim == 64 ? 2 : 1;
    spec.still = bits < 16;
    check_attention(GetParam(), rig(), spec);
  }
}

TEST_P(Attention, Sinks) {
  for (const bool invariant : {false, true}) {
    if (invariant && !GetParam().cuda) continue;
    for (const int window : {0, 128}) {
      AttentionCase spec = mixed_case("sinks", {1, 16, 2, 64, DType::f16, {.batch_invariant = invariant}}, window);
      // There a GPU splits the keys, and must count a sink once.
      if (GetParam().cuda) spec.steps = long_steps();
      spec.has_sinks = true;
      spec.name += GetParam().cuda ? ", long" : "";
      check_attention(GetParam(), rig(), spec);
    }
  }
}

TEST_P(Attention, GemmasScaleValueNormsSecondRopeAndImages) {
  for (const auto& [head_dim, window] : {std::pair{64, 30}, {128, 0}, {256, 100}}) {
    if (head_dim > 64 && kIsEmulated) continue;
    AttentionCase spec = mixed_case("Gemma", {2, 4, 2, head_dim}, window);
    spec.steps = deep_steps();
    spec.head_norms = spec.is_like_gemma = true;
    check_attention(GetParam(), rig(), spec);
  }
}

TEST_P(Attention, EachWindowSplitsItsOwnKeys) {
  if (!GetParam().cuda) GTEST_SKIP() << "Only a GPU plans how keys are split.";
  for (const bool invariant : {false, true}) {
    AttentionCase spec = mixed_case("long, two windows", {1, 2, 1, 64, DType::f16, {.batch_invariant = invariant}});
    spec.steps = long_steps();
    spec.mixed_layers = {{0, 1, 0, 0}, {0, 2, 700, 1}};
    check_attention(GetParam(), rig(), spec);
  }
}

TEST_P(Attention, AmplitudeAxesAndHeadNorms) {
  for (const int head_dim : {64, 128}) {
    for (const int dimensions : {head_dim, 20}) {
      const RopePairing pairing = head_dim == 64 ? RopePairing::interleaved : RopePairing::half_split;
      check_attention(GetParam(), rig(),
                      {"options", {2, 6, 2, head_dim}, pairing, dimensions, false, mixed_steps(), 1.2F, true, true});
    }
  }
}

TEST_P(Attention, QuantizedCache) {
  for (const int bits : {8, 4}) {
    for (const auto& [group, head_dim, window] : {std::array{4, 128, 0}, {3, 64, 70}, {17, 64, 0}, {2, 20, 0}}) {
      if (GetParam().cuda ? head_dim == 20 : group == 17) continue;
      AttentionCase spec = mixed_case("still", {2, 2 * group, 2, head_dim, DType::f16, {.cache_bits = bits}}, window);
      spec.still = true;
      check_attention(GetParam(), rig(), spec);
    }
  }
  // Here a last place may tip a number to the next level.
  AttentionCase spec = mixed_case("normed", {1, 4, 2, 128, DType::f16, {.cache_bits = 8}});
  spec.head_norms = true;
  check_attention(GetParam(), rig(), spec, 0.01F);
}

TEST_P(Attention, QuantizedCacheIsSmallerAndCloseToTheExactOne) {
  const AttentionCase exact = mixed_case("mixed", {1, 8, 2, 128});
  const PerSequence qkv = random_qkv(exact);
  for (const auto& [bits, tolerance] : {std::pair{8, 0.06F}, {4, 0.9F}}) {
    AttentionCase spec = exact;
    spec.shape.numerics.cache_bits = bits;
    expect_each(Runner(rig(), spec, spec.steps, DType::f16).run(qkv), wanted_of(exact, qkv, DType::f16),
                "strays from the exact cache", within(tolerance));
    spec.shape.layers = 32;
    const std::size_t bytes = rig().device().page_bytes(spec.shape);
    spec.shape.numerics = {};
    if (GetParam().is_plain()) continue;
    EXPECT_LT(16 * bytes, (bits + 1) * rig().device().page_bytes(spec.shape));
  }
}

TEST_P(Attention, BatchInvariance) {
  if (!GetParam().cuda) GTEST_SKIP() << "Every other case holds the CPU to this.";
  for (const auto& [group, head_dim, window, bits] :
       {std::array{4, 128, 0, 16}, {17, 64, 0, 16}, {7, 128, 100, 8}, {2, 64, 0, 4}}) {
    AttentionCase spec = mixed_case("invariant", {1, 2 * group, 2, head_dim, DType::f16, {bits, false, true}}, window);
    spec.head_norms = bits != 4;
    spec.still = bits == 4;
    check_attention(GetParam(), rig(), spec, bits == 8 ? 0.01F : 0);
  }
  for (const auto& [head_dim, window, bits] : {std::array{128, 0, 16}, {64, 700, 8}}) {
    const AttentionShape shape{1, 2, 1, head_dim, DType::f16, {bits, false, true}};
    check_attention(GetParam(), rig(),
                    with_window({"long", shape, RopePairing::interleaved, 64, false, long_steps()}, window),
                    bits == 8 ? 0.01F : 0);
  }
  // More spans of keys than the launch has blocks for.
  std::vector<Step> steps(2);
  for (int sequence = 0; sequence < 6; ++sequence) {
    steps[0].push_back({sequence, 500 + 130 * sequence});
    steps[1].push_back({sequence});
  }
  const AttentionShape wide{1, 40, 40, 64, DType::f16, {.batch_invariant = true}};
  check_attention(GetParam(), rig(), {"wide", wide, RopePairing::half_split, 64, false, steps});
}

/// Drafts of every count cross pages' edges, alone and beside others and padding. Some are rejected.
std::vector<Step> draft_steps(int long_prompt, bool rejects = true) {
  Random random(long_prompt);
  std::vector<Step> steps{{{0, long_prompt}, {1, 50}, {2, 17}, {3, 250}}};
  for (int round = 0; round < 18; ++round) {
    const int width = 2 << round % 4;
    Step& step = steps.emplace_back();
    for (int sequence = 0; sequence < (round % 3 == 0 ? 1 : 4); ++sequence) {
      const int rows = sequence == round % 4 || round % 3 == 0 ? width : 1 + random.below(width);
      const int rejected = rejects ? random.below(2) * random.below(rows) : 0;
      step.push_back({sequence, rows - rejected, rejected});
    }
    if (round % 3 == 1) step.insert(step.end(), {{-1, width}, {-1, 1}, {-1, 0}});
  }
  return steps;
}

TEST_P(Attention, DraftsGiveWhatTheirTokensWouldAndRejectedOnesLeaveNoTrace) {
  for (const auto& [group, head_dim, window, bits, invariant, prompt] : {std::array{4, 128, 0, 16, 0, 1500},
                                                                         {3, 64, 70, 16, 0, 120},
                                                                         {7, 128, 100, 8, 1, 500},
                                                                         {1, 64, 0, 4, 1, 490},
                                                                         {17, 128, 0, 16, 1, 1100},
                                                                         {4, 128, 0, 4, 0, 505}}) {
    if (!GetParam().cuda && (kIsEmulated ? prompt > 200 : prompt > 1000)) continue;
    const AttentionShape shape{1, 2 * group, 2, head_dim, DType::f16, {bits, false, invariant != 0}};
    AttentionCase spec = mixed_case("drafts", shape, window);
    spec.steps = draft_steps(prompt);
    spec.has_drafts = true;
    spec.still = bits < 16;
    spec.head_norms = group == 3;
    check_attention(GetParam(), rig(), spec);
  }
}

TEST_P(Attention, HeadsOf256) {
  if (!GetParam().cuda) GTEST_SKIP() << "The CPU has no kernels of their own for them.";
  for (const auto& [group, window, bits, invariant, drafts] : {std::array{6, 0, 16, 0, 0},
                                                               {2, 70, 16, 1, 0},
                                                               {8, 0, 16, 0, 1},
                                                               {6, 0, 16, 1, 1},
                                                               {6, 0, 8, 0, 1},
                                                               {4, 0, 4, 1, 1}}) {
    const AttentionShape shape{1, 2 * group, 2, 256, DType::f16, {bits, false, invariant != 0}};
    AttentionCase spec = mixed_case(drafts != 0 ? "drafts" : "mixed", shape, window);
    if (drafts != 0) spec.steps = draft_steps(600);
    spec.rope_dimensions = 64;
    spec.has_drafts = drafts != 0;
    spec.still = bits < 16;
    spec.head_norms = spec.three_axes = bits == 16 && group == 6;
    check_attention(GetParam(), rig(), spec);
  }
}

TEST_P(Attention, ABlockSeesAllOfItselfAfterKeysThatHadNoQueries) {
  for (const auto& [head_dim, window] : {std::pair{128, 0}, {64, 100}}) {
    AttentionCase spec = mixed_case("block", {1, 8, 2, head_dim});
    spec.steps = draft_steps(kIsEmulated ? 120 : 500, false);
    spec.mixed_layers = {{0, 1, window, 0, false}};
    spec.has_drafts = spec.head_norms = true;
    const PerSequence qkv = random_qkv(spec);
    PerSequence wanted = Runner(oracle(), spec, spec.steps, DType::f16).run(qkv);
    for (const Part& part : spec.steps.front()) {
      Table& rows = wanted[0][part.sequence];
      std::fill_n(rows.values.begin(), part.rows * rows.width, 0.0F);
    }
    spec.skips_prompts = true;
    Runner runner(rig(), spec, spec.steps, DType::f16);
    runner.poison_cache();
    expect_each(runner.run(qkv), wanted, "differs from the plain path", within(0.02F));
    spec.mixed_layers.front().causal = true;
    EXPECT_FALSE(within(0.02F)(Runner(rig(), spec, spec.steps, DType::f16).run(qkv)[0][0], wanted[0][0]));
  }
}

TEST_P(Attention, LastPagesOfAPoolOfMoreThanFourBillionElements) {
  if (!GetParam().cuda) GTEST_SKIP() << "It would take too much of the host's address space.";
  for (const int bits : {16, 4}) {
    AttentionCase spec = mixed_case("far", {1, 16, 8, 128, DType::f16, {.cache_bits = bits}});
    spec.still = bits == 4;
    const int skipped_pages = static_cast<int>((std::size_t{1} << 32U) / (std::size_t{2} * kPageTokens * 8 * 128));
    if (rig().device().free_bytes() < 2 * rig().device().page_bytes(spec.shape) * skipped_pages) {
      GTEST_SKIP() << "The GPU has too little free memory.";
    }
    const PerSequence qkv = random_qkv(spec);
    expect_each(Runner(rig(), spec, spec.steps, DType::f16, skipped_pages).run(qkv),
                Runner(rig(), spec, spec.steps, DType::f16).run(qkv), "differs at the pool's end", equals);
  }
}

}  // namespace
}  // namespace tailrace::ops
