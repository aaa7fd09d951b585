// A shortlisted head, held to the same device's whole head.
#include "device/shortlist.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <limits>
#include <numeric>

#include "base/error.h"
#include "ops/rig.h"
#include "ops/stored.h"

namespace tailrace::ops {
namespace {

constexpr int kHeadTokens = 8203;
constexpr float kLeftOut = std::numeric_limits<float>::lowest();

std::vector<Target> shortlisting_targets() {
  std::vector<Target> targets = all_targets();
  std::erase_if(targets, [](const Target& target) { return target.is_plain(); });
  return targets;
}

class Shortlists : public OpTest {};
INSTANTIATE_TEST_SUITE_P(, Shortlists, testing::ValuesIn(shortlisting_targets()),
                         [](const auto& instance) { return instance.param.name(); });

class Head {
 public:
  /// The head is the second half of a vocabulary, as a rank's may be.
  static constexpr int kFirstToken = 8200;
  static constexpr int kVocabulary = kFirstToken + kHeadTokens;

  Head(Rig& rig, const Table& weights, DType type, const Table& biases = {})
      : rig_(rig), norm_{rig.load_vector(Table(1, weights.width, 1), DType::f32), 1e-5F} {
    auto stored = std::make_shared<StoredMatrix>();
    stored->outputs = weights.rows;
    stored->inputs = weights.width;
    stored->weight = store(weights, type);
    if (biases.rows > 0) stored->bias = store(biases, DType::f32);
    matrix_ = rig.load({.slices = {{stored, 0, weights.rows}}, .shortlisted = true}, type);
    Needs needs = small_needs(64, type);
    needs.matrices = {{matrix_.get(), 64}};
    rig.device().reserve(needs);
  }

  /// Whole without `samples`.
  Table logits(const Table& input, const std::vector<SampleRow>& samples = {},
               const std::vector<std::uint32_t>& masks = {}, const Batch& batch = {}) const {
    const Tensor given = rig_.input(input, DType::f32);
    const Tensor rows = rig_.input(samples);
    const Tensor words = rig_.input(masks);
    const Tensor output = rig_.output(input.rows, kHeadTokens, DType::f32);
    rig_.device().linear(given.rows, *matrix_, output.rows,
                         {.norm = &norm_,
                          .samples = samples.empty() ? nullptr : rows.as<SampleRow>(),
                          .head_part = {kFirstToken, kVocabulary, words.as<std::uint32_t>(), batch}});
    return rig_.read(output);
  }

 private:
  Rig& rig_;
  Norm norm_;
  std::shared_ptr<const Matrix> matrix_;
};

/// Checks that each row keeps the true logits of the best tokens that it may draw, and of none that it may not.
/// Returns the most that a shortlisted row kept.
int check_shortlist(const Target& target, const Head& head, const Table& input, const std::vector<SampleRow>& samples,
                    const std::vector<std::uint32_t>& masks = {}) {
  const Table whole = head.logits(input);
  const Table listed = head.logits(input, samples, masks);
  EXPECT_TRUE(equals(head.logits(input, samples, masks), listed)) << "differs when run again";
  int most_kept = 0;
  for (int row = 0; row < input.rows; ++row) {
    const SampleRow& sample = samples[row];
    const auto may_draw = [&](int output) {
      const int token = Head::kFirstToken + output;
      const std::size_t word = sample.mask * ceil_div(Head::kVocabulary, 32) + token / 32;
      return (sample.token_count == 0 || token < sample.token_count) &&
             (sample.mask < 0 || (masks[word] >> token % 32 & 1U) != 0);
    };
    std::vector<float> ranked;
    float size = 0;
    for (int token = 0; token < kHeadTokens; ++token) {
      if (may_draw(token)) ranked.push_back(whole.at(row, token));
      size = std::max(size, std::abs(whole.at(row, token)));
    }
    std::ranges::sort(ranked, std::greater());
    const bool is_whole = sample.reads_best == 0 || sample.reads_best > 128;
    const float last_read =
        is_whole || std::ssize(ranked) < sample.reads_best ? kLeftOut : ranked[sample.reads_best - 1];
    // A GPU's kernels add in different orders.
    const float tolerance = target.cuda ? 2e-4F * size : 0;
    int kept = 0;
    int wrong = 0;
    for (int token = 0; token < kHeadTokens; ++token) {
      const bool is_kept = listed.at(row, token) != kLeftOut;
      const bool is_read = is_whole || (may_draw(token) && whole.at(row, token) >= last_read);
      const bool is_true = std::abs(listed.at(row, token) - whole.at(row, token)) <= tolerance;
      kept += is_kept ? 1 : 0;
      wrong += (is_kept ? !is_true || !(is_whole || may_draw(token)) : is_read) ? 1 : 0;
    }
    EXPECT_EQ(wrong, 0) << "row " << row << " of " << input.rows << ", which reads " << sample.reads_best;
    if (!is_whole) most_kept = std::max(most_kept, kept);
  }
  return most_kept;
}

std::vector<SampleRow> mixed_rows(int rows) {
  std::vector<SampleRow> samples(rows);
  for (int row = 0; row < rows; ++row) samples[row].reads_best = std::array{1, 40, 0, 128, 129, 7}[row % 6];
  return samples;
}

TEST_P(Shortlists, AnOrdinaryHeadHasFewTokensRescored) {
  for (const auto& [type, width] : {std::pair{DType::f16, GetParam().cuda ? 584 : 96}, {DType::bf16, 128}}) {
    SCOPED_TRACE(name_of(type));
    Random random(width);
    const Head head(rig(), random.table(kHeadTokens, width, 1), type, random.table(1, kHeadTokens, 1));
    for (const int rows : kIsEmulated ? std::vector{6} : std::vector{1, 4, 7, 20, 64}) {
      const int kept = check_shortlist(GetParam(), head, random.table(rows, width, 3), mixed_rows(rows));
      EXPECT_LT(kept, rows == 1 ? 100 : 1000);
    }
  }
}

TEST_P(Shortlists, ACrowdedHeadKeepsItsBestTokens) {
  constexpr int kWidth = 128;
  for (const DType type : {DType::f16, DType::bf16}) {
    // Near copies of a few rows, of one, and exact copies.
    for (const auto& [run, spread] : {std::pair{3000, 0.02F}, {kHeadTokens, 0.01F}, {2000, 0.0F}}) {
      SCOPED_TRACE(concat(name_of(type), ", runs of ", run));
      Random random(run);
      const Table originals = random.table(ceil_div(kHeadTokens, run), kWidth, 1);
      Table weights = random.table(kHeadTokens, kWidth, spread);
      for (int token = 0; token < kHeadTokens; ++token) {
        for (int input = 0; input < kWidth; ++input) weights.at(token, input) += originals.at(token / run, input);
      }
      const int rows = kIsEmulated ? 2 : 19;
      check_shortlist(GetParam(), Head(rig(), weights, type), random.table(rows, kWidth, 3), mixed_rows(rows));
    }
  }
}

TEST_P(Shortlists, OutliersWidenTheMargin) {
  constexpr int kWidth = 256;
  Random random(1);
  Table weights = random.table(kHeadTokens, kWidth, 0.01F);
  Table input = random.table(kIsEmulated ? 2 : 12, kWidth, 1);
  // Each group's other weights all round to zero, and these meet nothing.
  for (const int column : {5, 200}) {
    for (int token = 0; token < kHeadTokens; ++token) weights.at(token, column) *= 1000;
    for (int row = 0; row < input.rows; ++row) input.at(row, column) = 0;
  }
  for (int row = 1; row < input.rows; row += 2) input.at(row, 77) = 1000;
  check_shortlist(GetParam(), Head(rig(), weights, DType::f16), input, mixed_rows(input.rows));
}

TEST_P(Shortlists, OnlyTokensThatMayBeDrawnSetTheBar) {
  constexpr int kWidth = 64;
  constexpr int kWords = ceil_div(Head::kVocabulary, 32);
  Random random(1);
  const Head head(rig(), random.table(kHeadTokens, kWidth, 1), DType::f16);
  // One token in 16, and then only three.
  std::vector<std::uint32_t> masks(std::size_t{2} * kWords);
  for (int word = 0; word < kWords; ++word) masks[word] = random.bits() & random.bits() & random.bits() & random.bits();
  masks[2 * kWords - 9] = 0x1011;
  const std::vector<SampleRow> samples{{.mask = 0, .reads_best = 1},
                                       {.mask = 0, .reads_best = 20, .token_count = Head::kVocabulary - 3000},
                                       {.mask = 1, .reads_best = 20},
                                       {.reads_best = 5, .token_count = Head::kFirstToken + 700},
                                       {.reads_best = 1, .token_count = Head::kFirstToken - 1}};
  EXPECT_LT(check_shortlist(GetParam(), head, random.table(5, kWidth, 3), samples, masks), 200);
}

TEST_P(Shortlists, PenalizedTokensAreRescoredAndSetNoBar) {
  Random random(1);
  const Head head(rig(), random.table(kHeadTokens, 64, 1), DType::f16);
  const Table input = random.table(1, 64, 3);
  const Table whole = head.logits(input);
  std::vector<int> ranked(kHeadTokens);
  std::iota(ranked.begin(), ranked.end(), 0);
  std::ranges::sort(ranked, std::greater(), [&](int token) { return whole.at(0, token); });
  // The sequence has the best tokens, the worst, and one of another rank's. A later row then has the second worst.
  constexpr int kBest = 2 * kPageTokens - 3;
  std::vector<std::int32_t> history(ranked.begin(), ranked.begin() + kBest);
  history.insert(history.end(), {ranked.back(), -5, ranked[kHeadTokens - 2]});
  for (std::int32_t& token : history) token += Head::kFirstToken;
  HostBatch host;
  host.add(2, 2 * kPageTokens, {0, 1});
  DeviceBatch uploaded = rig().upload(host);
  const Tensor page_tokens = rig().input(history);
  uploaded.batch.page_tokens = page_tokens.as<std::int32_t>();

  const Table listed =
      head.logits(input, {{.later_rows = 1, .presence_penalty = 1, .reads_best = 3}}, {}, uploaded.batch);
  for (const int rank : {0, kBest - 1, kBest, kBest + 2, kHeadTokens - 1}) {
    EXPECT_NEAR(listed.at(0, ranked[rank]), whole.at(0, ranked[rank]), 0.01) << rank;
  }
  EXPECT_EQ(listed.at(0, ranked[kHeadTokens - 2]), kLeftOut);
}

TEST_P(Shortlists, ACpuRowIgnoresItsNeighbours) {
  if (GetParam().cuda) GTEST_SKIP() << "A GPU chooses its kernel by the number of rows.";
  Random random(1);
  const Head head(rig(), random.table(kHeadTokens, 96, 1), DType::bf16);
  const Table input = random.table(6, 96, 3);
  const std::vector<SampleRow> samples = mixed_rows(input.rows);
  const Table together = head.logits(input, samples);
  for (int row = 0; row < input.rows; ++row) {
    EXPECT_TRUE(equals(head.logits(input.slice(row, 1), {samples[row]}), together.slice(row, 1))) << row;
  }
}

TEST_P(Shortlists, NoFaultIsHidden) {
  const auto is_finite = [](float value) { return std::isfinite(value); };
  const std::vector<SampleRow> greedy{{.reads_best = 1}};
  Table weights = Random(1).table(kHeadTokens, 32, 1);
  weights.at(100, 3) = NAN;
  weights.at(kHeadTokens - 1, 31) = -INFINITY;
  const Head head(rig(), weights, DType::f16);
  EXPECT_EQ(std::ranges::count_if(head.logits(Table(1, 32, 1), greedy).values, is_finite), kHeadTokens - 2);
  EXPECT_TRUE(std::ranges::none_of(head.logits(Table(1, 32, NAN), greedy).values, is_finite));
}

}  // namespace
}  // namespace tailrace::ops
