#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "base/error.h"
#include "ops/rig.h"

namespace tailrace::ops {
namespace {

/// A sequence's next `rows` tokens.
struct Part {
  int sequence = 0;
  int rows = 1;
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
};

/// One table for each layer and sequence, with a row for each token.
using PerSequence = std::vector<std::vector<Table>>;

/// Queries and keys are uniform in this range, and values in [-1, 1]. Scores then deviate by 2.4, which is sharp.
constexpr float kAmplitude = 2.7F;

std::vector<int> final_lengths(const std::vector<Step>& steps) {
  std::vector<int> lengths;
  for (const Step& step : steps) {
    for (const Part& part : step) {
      if (part.sequence < 0) continue;
      lengths.resize(std::max<std::size_t>(lengths.size(), part.sequence + 1));
      lengths[part.sequence] += part.rows;
    }
  }
  return lengths;
}

PerSequence random_qkv(const AttentionCase& spec) {
  const AttentionShape& shape = spec.shape;
  Random random(shape.qkv_width());
  PerSequence qkv(shape.layers);
  for (std::vector<Table>& layer : qkv) {
    for (const int length : final_lengths(spec.steps)) {
      Table table = random.table(length, shape.qkv_width(), 1);
      for (int row = 0; row < length; ++row) {
        for (int i = 0; i < (shape.query_heads + shape.kv_heads) * shape.head_size; ++i) table.at(row, i) *= kAmplitude;
      }
      layer.push_back(exact_in_every_type(std::move(table)));
    }
  }
  return qkv;
}

/// Runs steps of one case over a fresh cache.
class Runner {
 public:
  Runner(Rig& rig, const AttentionCase& spec, const std::vector<Step>& steps, DType compute_type)
      : rig_(rig),
        spec_(spec),
        steps_(steps),
        type_(rig.device().activation_type(compute_type)),
        rope_(rig.upload_rope(spec.pairing, spec.rope_dimensions)) {
    StepLimits limits = small_limits(kPoisonPages * kPageTokens, compute_type);
    limits.attention = spec.shape;
    limits.attention.compute_type = compute_type;
    limits.sequences = kPoisonPages;
    for (const Step& step : steps) {
      const auto add_rows = [](int rows, const Part& part) { return rows + part.rows; };
      limits.rows = std::max(limits.rows, std::accumulate(step.begin(), step.end(), 0, add_rows));
      limits.sequences = std::max(limits.sequences, static_cast<int>(step.size()));
    }
    rig.device().reserve(limits);

    const std::vector<int> lengths = final_lengths(steps);
    int pages = 2;
    for (const int length : lengths) pages += ceil_div(length, kPageTokens);
    cache_ = rig.device().create_cache(limits.attention, pages);
    const std::vector<std::int32_t> order = Random(steps.size()).permutation(pages);
    auto next = order.begin();
    for (const int length : lengths) {
      pages_.emplace_back(next, next + ceil_div(length, kPageTokens));
      next += ceil_div(length, kPageTokens);
    }
  }

  /// Fills every page with NaN, as a failed request may leave it.
  void poison_cache() {
    for (int first = 0; first < cache_->pages(); first += kPoisonPages) {
      HostBatch batch;
      for (int page = first; page < std::min(first + kPoisonPages, cache_->pages()); ++page) {
        batch.add(kPageTokens, kPageTokens, {page});
      }
      attend(batch, [&](int /*layer*/) { return Table(1, spec_.shape.qkv_width(), NAN); });
    }
  }

  PerSequence run(const PerSequence& qkv) {
    PerSequence outputs(qkv.size(), std::vector<Table>(pages_.size()));
    for (const Step& step : steps_) {
      const auto done = [&](const Part& part) { return outputs[0][part.sequence].rows; };
      HostBatch batch;
      for (const Part& part : step) add_part(batch, part, part.sequence < 0 ? 0 : done(part));
      const std::vector<Table> attended = attend(batch, [&](int layer) {
        Table rows;
        for (const Part& part : step) {
          rows.append(part.sequence < 0 ? Table(1, spec_.shape.qkv_width(), 1)
                                        : qkv[layer][part.sequence].slice(done(part), part.rows));
        }
        return rows;
      });
      for (std::size_t layer = 0; layer < qkv.size(); ++layer) {
        for (std::size_t index = 0; index < step.size(); ++index) {
          const Table rows = attended[layer].slice(batch.sequences[index].first_row, step[index].rows);
          if (step[index].sequence >= 0) {
            outputs[layer][step[index].sequence].append(rows);
          } else {
            EXPECT_TRUE(equals(rows, Table(1, rows.width))) << "padding at place " << index;
          }
        }
      }
    }
    return outputs;
  }

 private:
  static constexpr int kPoisonPages = 8;

  void add_part(HostBatch& batch, const Part& part, int done) const {
    if (part.sequence < 0) return batch.add_padding();
    // Stretched angles stay small, since at a large one a last-place difference in exp2 would show.
    const int first_position = part.sequence % 3 * (spec_.stretched ? 20 : 15000);
    batch.add(part.rows, done + part.rows, pages_[part.sequence], first_position);
    if (spec_.stretched) batch.sequences.back().rope_log2_stretch = 0.7F * static_cast<float>(part.sequence % 4);
  }

  template <typename QkvOfLayer>
  std::vector<Table> attend(const HostBatch& host_batch, const QkvOfLayer& qkv_of) {
    const DeviceBatch uploaded = rig_.upload(host_batch);
    const Batch& batch = uploaded.batch;
    rig_.device().plan_attention(batch, *cache_, rope_.rope);
    std::vector<Table> outputs;
    for (int layer = 0; layer < spec_.shape.layers; ++layer) {
      const Tensor qkv = rig_.input(qkv_of(layer), type_, batch.row_count);
      const Tensor output = rig_.output(batch.row_count, spec_.shape.output_width(), type_);
      rig_.device().attend(qkv.rows, batch, *cache_, layer, rope_.rope, output.rows);
      outputs.push_back(rig_.read(output));
    }
    return outputs;
  }

  Rig& rig_;
  const AttentionCase& spec_;
  std::vector<Step> steps_;
  DType type_;
  DeviceRope rope_;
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

void check_attention(const Target& target, Rig& rig, const AttentionCase& spec) {
  const AttentionShape& shape = spec.shape;
  const std::string name =
      concat(spec.name, ": ", shape.query_heads, " query and ", shape.kv_heads, " KV heads of ", shape.head_size, ", ",
             spec.rope_dimensions, spec.pairing == RopePairing::half_split ? " half-split" : " interleaved",
             " RoPE dimensions", spec.stretched ? ", stretched" : "");
  static std::map<std::string, std::pair<PerSequence, PerSequence>> problems;
  auto& [qkv, wanted] = problems[name];
  if (wanted.empty()) {
    qkv = random_qkv(spec);
    wanted = Runner(oracle(), spec, in_one_step(spec), DType::f16).run(qkv);
  }
  for (const DType compute_type : rig.compute_types()) {
    SCOPED_TRACE(concat(name, ", in ", name_of(compute_type)));
    Runner runner(rig, spec, spec.steps, compute_type);
    runner.poison_cache();
    const PerSequence got = runner.run(qkv);
    // Rounding the turned queries and keys moves a score in proportion to the scores' deviation. The weights and the
    // output are rounded once each.
    const float score_deviation = kAmplitude * kAmplitude / 3;
    const float tolerance =
        (4 * score_deviation + 2) * target.attention_error(rig.device().activation_type(compute_type));
    expect_each(got, wanted, "differs from the plain path", [&](const Table& left, const Table& right) {
      return matches(left, right, Table(right.rows, right.width, tolerance));
    });
    if (target.cuda) {
      expect_each(runner.run(qkv), got, "differs when run again", equals);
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

void check_group_sizes(const Target& target, Rig& rig, int head_size) {
  for (const int group : {1, 2, 3, 4, 7, 8, 9, 16, 17, 32}) {
    const int kv_heads = group < 4 ? 3 : group < 17 ? 2 : 1;
    const AttentionShape shape{1, group * kv_heads, kv_heads, head_size};
    check_attention(target, rig, {"mixed", shape, RopePairing::half_split, head_size, false, mixed_steps()});
  }
}

TEST_P(Attention, GroupSizesWithHeadsOf64) { check_group_sizes(GetParam(), rig(), 64); }
TEST_P(Attention, GroupSizesWithHeadsOf128) { check_group_sizes(GetParam(), rig(), 128); }

TEST_P(Attention, RopeVariantsOverSeveralLayers) {
  for (const int head_size : {64, 128}) {
    for (const RopePairing pairing : {RopePairing::half_split, RopePairing::interleaved}) {
      const AttentionShape shape{3, 4, 2, head_size};
      check_attention(GetParam(), rig(), {"layers", shape, pairing, head_size / 2, false, mixed_steps()});
      check_attention(GetParam(), rig(), {"layers", shape, pairing, head_size, true, mixed_steps()});
    }
  }
  check_attention(GetParam(), rig(), {"mixed", {1, 2, 1, 128}, RopePairing::half_split, 32, true, mixed_steps()});
}

TEST_P(Attention, OddHeadSizes) {
  if (GetParam().cuda) GTEST_SKIP() << "Cards run heads of 64 and 128.";
  for (const int head_size : {2, 16, 20, 80, 256}) {
    if (kIsEmulated && head_size != 20) continue;
    check_attention(GetParam(), rig(),
                    {"mixed", {2, 6, 2, head_size}, RopePairing::half_split, head_size, false, mixed_steps()});
  }
}

TEST_P(Attention, LongSequenceAmongShortOnes) {
  std::vector<Step> steps{{{0, 1500}, {1, 5}}, {{1}, {0, 1025}, {2, 300}}, {{0, 530}, {3, 64}}};
  // The long one decodes across a page's edge at 3,072, alone and in company.
  for (int step = 0; step < 12; ++step) {
    steps.push_back({{0}});
    steps.push_back({{1}, {0}, {2}, {3}, kPadding});
  }
  steps.push_back({{0}, {1, 70}});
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

}  // namespace
}  // namespace tailrace::ops
