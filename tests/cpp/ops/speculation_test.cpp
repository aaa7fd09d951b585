// The ops on slots, and a learned drafter's. Each is held to its rule, written out again on whole sequences.
#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <numeric>

#include "base/error.h"
#include "device/drafting.h"
#include "ops/rig.h"
#include "ops/stored.h"

namespace tailrace::ops {
namespace {

using Tokens = std::vector<std::int32_t>;

/// One sequence of a step.
struct Drawing {
  /// Its last `drawn.size()` are the step's rows: the newest token and the drafts.
  Tokens text;
  Tokens drawn;
  /// By the step before.
  int rejected = 0;
  int imposed = -1;

  int rows() const { return static_cast<int>(drawn.size()); }
  int start() const { return static_cast<int>(text.size()) - rows(); }

  /// The text once the step has drawn.
  Tokens after() const {
    int gained = 1;
    while (gained < rows() && drawn[gained - 1] >= 0 && drawn[gained] >= 0 &&
           (imposed >= 0 ? gained <= imposed : drawn[gained - 1] == text[start() + gained])) {
      ++gained;
    }
    Tokens tokens(text.begin(), text.begin() + start() + gained);
    tokens.push_back(std::max(drawn[gained - 1], 0));
    return tokens;
  }
};

/// Few kinds of token make many matches, and some texts repeat a long run.
std::vector<Drawing> random_drawings(int count, int longest) {
  Random random(longest);
  std::vector<Drawing> drawings(count);
  for (Drawing& drawing : drawings) {
    const int rows = 1 + random.below(kMaxDrafts + 1);
    const int kinds = random.pick({1, 2, 5, 40, 1000});
    const int period = random.pick({3, 50, longest, longest, longest});
    for (int index = rows + random.below(random.pick({2, 70, longest})); index > 0; --index) {
      const bool repeats = std::ssize(drawing.text) >= period && random.below(30) > 0;
      drawing.text.push_back(repeats ? drawing.text.end()[-period] : random.below(kinds));
    }
    drawing.drawn.assign(drawing.text.end() - rows + 1, drawing.text.end());
    drawing.drawn.push_back(random.below(kinds));
    if (random.below(3) > 0)
      drawing.drawn[random.below(rows)] = random.pick({0, 1, kAllTokensBanned, kNonFiniteLogits});
    drawing.rejected = random.below(kMaxDrafts + 1);
    if (random.below(8) == 0) drawing.imposed = random.below(kMaxDrafts + 1);
  }
  return drawings;
}

/// A step of those on a device, staged as the engine stages it. Padding follows them.
struct StagedStep {
  static constexpr int kPosition = 1000;
  static constexpr int kDraw = 500;

  StagedStep(Rig& rig, const std::vector<Drawing>& drawings, const SampleRow& rule = {}) {
    const auto count = static_cast<int>(drawings.size());
    HostBatch host;
    host.decode_width = kMaxDrafts + 1;
    std::vector<Slot> old_slots(count);
    std::vector<SlotUse> all_uses;
    std::vector<SampleRow> rules;
    std::vector<TokenLogprob> draws;
    Tokens history;
    for (const Drawing& drawing : drawings) {
      const int index = static_cast<int>(all_uses.size());
      const int staged_length = static_cast<int>(drawing.text.size()) + drawing.rejected;
      Tokens pages(ceil_div(staged_length, kPageTokens));
      std::iota(pages.rbegin(), pages.rend(), static_cast<int>(history.size()) / kPageTokens);
      history.resize(history.size() + pages.size() * kPageTokens, drawing.after().back());
      for (int token = 0; token < std::ssize(drawing.text); ++token) {
        history[pages[token / kPageTokens] * kPageTokens + token % kPageTokens] = drawing.text[token];
      }
      host.add(drawing.rows(), staged_length, pages, kPosition);
      Slot& slot = old_slots[count - 1 - index];
      slot.newest = drawing.start();
      std::copy(drawing.text.begin() + drawing.start(), drawing.text.end(), slot.tokens);
      all_uses.push_back({.slot = count - 1 - index,
                          .draws = drawing.rows(),
                          .first_draw = static_cast<int>(draws.size()),
                          .imposed = drawing.imposed,
                          .script = index % 2 - 1,
                          .resumes = 1,
                          .has_draft_pages = index != 1});
      for (int row = 0; row < drawing.rows(); ++row) {
        rules.emplace_back(rule).draw = kDraw + drawing.rejected + row;
        draws.push_back({drawing.drawn[row]});
      }
    }
    host.add_padding();
    all_uses.emplace_back();
    Tokens counting(kScriptTokens);
    std::iota(counting.begin(), counting.end(), 0);

    uploaded = rig.upload(host);
    slots = rig.output(old_slots);
    uses = rig.input(all_uses);
    outcomes = rig.output(std::vector<Slot>(count + 1));
    samples = rig.output(rules);
    chosen = rig.input(draws);
    script = rig.input(counting);
    page_tokens = rig.input(history);
    uploaded.batch.page_tokens = page_tokens.as<std::int32_t>();
    step = {slots.as<Slot>(),
            uses.as<SlotUse>(),
            outcomes.as<Slot>(),
            uploaded.rows.as<BatchRow>(),
            uploaded.sequences.as<BatchSequence>(),
            samples.as<SampleRow>(),
            chosen.as<TokenLogprob>(),
            script.as<std::int32_t>(),
            true};
    rig.device().reserve(small_needs(1, DType::f16));
    rig.device().begin_step(uploaded.batch, step);
    rig.device().accept(uploaded.batch, step);
  }

  DeviceBatch uploaded;
  Tensor slots;
  Tensor uses;
  Tensor outcomes;
  Tensor samples;
  Tensor chosen;
  Tensor script;
  Tensor page_tokens;
  SlotStep step;
};

/// The length of the match at the best earlier place, and the text continued from there.
std::pair<int, Tokens> look_up(Tokens text) {
  const int newest = static_cast<int>(text.size()) - 1;
  std::pair best(std::string(kLongestMatch, '0'), newest - 1);
  for (int end = 0; end < newest; ++end) {
    std::string agrees;
    for (int back = 0; back < kLongestMatch; ++back) {
      agrees += back <= end && text[end - back] == text[newest - back] ? '1' : '0';
    }
    if (agrees.find('1') < kAnchorTokens) best = std::max(best, {agrees, end});
  }
  for (int draft = 0; draft < kMaxDrafts; ++draft) text.push_back(text[best.second + 1 + draft]);
  return {static_cast<int>((best.first + '0').find('0')), Tokens(text.begin() + newest, text.end())};
}

Tokens tokens_of(const Slot& slot) { return {std::begin(slot.tokens), std::end(slot.tokens)}; }

TAILRACE_OP_SUITE(Speculation);

TEST_P(Speculation, AStepResumesFromItsSlotsAndLeavesTheNextDrafts) {
  for (const auto& [count, longest] : {std::pair{300, 400}, {24, GetParam().cuda ? 40000 : 3000}}) {
    const std::vector<Drawing> drawings = random_drawings(count, longest);
    const StagedStep staged(rig(), drawings);
    const auto rows = rig().read_as<BatchRow>(staged.uploaded.rows);
    const auto sequences = rig().read_as<BatchSequence>(staged.uploaded.sequences);
    const auto samples = rig().read_as<SampleRow>(staged.samples);
    const auto slots = rig().read_as<Slot>(staged.slots);
    const auto outcomes = rig().read_as<Slot>(staged.outcomes);
    for (int index = 0; index < count; ++index) {
      SCOPED_TRACE(index);
      const Drawing& drawing = drawings[index];
      ASSERT_EQ(sequences[index].length, std::ssize(drawing.text));
      for (int own = 0; own < drawing.rows(); ++own) {
        const int row = sequences[index].first_row + own;
        ASSERT_EQ(rows[row].token, drawing.text[drawing.start() + own]);
        ASSERT_EQ(rows[row].position, StagedStep::kPosition + drawing.start() + own);
        ASSERT_EQ(samples[row].draw, StagedStep::kDraw + own);
        ASSERT_EQ(samples[row].forced_token, index % 2 == 0 ? -1 : kMaxDrafts - drawing.rejected + own);
      }
      const Tokens after = drawing.after();
      const auto [match, tokens] = look_up(after);
      for (const Slot& slot : {slots[count - 1 - index], outcomes[index]}) {
        ASSERT_EQ(slot.newest, std::ssize(after) - 1);
        ASSERT_EQ(slot.gained, slot.newest - drawing.start());
        ASSERT_EQ(slot.match, match);
        ASSERT_EQ(tokens_of(slot), tokens);
      }
    }
    EXPECT_EQ(outcomes.back().gained, 0);
  }
}

TEST_P(Speculation, ADraftersRowsFollowTheTokensThatWereKept) {
  constexpr int kCount = 20;
  constexpr int kMask = 77;
  const std::vector<Drawing> drawings = random_drawings(kCount, 200);
  const StagedStep staged(rig(), drawings);
  const Batch& batch = staged.uploaded.batch;
  DraftOps& ops = rig().device().draft_ops();
  const Tensor shifted = rig().output(std::vector<BatchRow>(batch.row_count));
  ops.shift_tokens(batch, staged.step, shifted.as<BatchRow>());
  const std::vector<BatchRow> shifted_rows = rig().read_as<BatchRow>(shifted);
  auto next = shifted_rows.begin();
  for (const Drawing& drawing : drawings) {
    for (const std::int32_t token : drawing.drawn) ASSERT_EQ(next++->token, std::max(token, 0));
  }

  for (const auto& [rows_each, offset, draft] : {std::array{8, 0, -1}, {1, -1, -1}, {1, 2, 2}}) {
    const Tensor drafts = rig().output(Table(kCount + 1, kDraftRowWidth, 9), DType::f32);
    const Tensor rows = rig().output(std::vector<BatchRow>(std::size_t{kCount + 1} * rows_each));
    const Tensor sequences = rig().output(std::vector<BatchSequence>(kCount + 1));
    const Tensor last_rows = rig().output(Tokens(kCount + 1));
    ops.begin_pass(batch, staged.step,
                   {rows_each, offset, draft, kMask, drafts.as<float>(), rows.as<BatchRow>(),
                    sequences.as<BatchSequence>(), last_rows.as<std::int32_t>()});
    EXPECT_TRUE(equals(rig().read(drafts), Table(kCount + 1, kDraftRowWidth, draft < 0 ? 0 : 9)));
    const auto got_rows = rig().read_as<BatchRow>(rows);
    const auto got_sequences = rig().read_as<BatchSequence>(sequences);
    const Tokens got_last_rows = rig().read_as<std::int32_t>(last_rows);
    for (int index = 0, first_row = 0; index < kCount; first_row += drawings[index++].rows()) {
      const Tokens after = drawings[index].after();
      const int newest = static_cast<int>(after.size()) - 1;
      ASSERT_EQ(got_sequences[index].length, index == 1 ? 0 : newest + offset + rows_each);
      if (index == 1) continue;
      ASSERT_EQ(got_last_rows[index], first_row + newest - 1 - drawings[index].start());
      for (int own = 0; own < rows_each; ++own) {
        const BatchRow& row = got_rows[got_sequences[index].first_row + own];
        ASSERT_EQ(row.token, own > 0 ? kMask : draft < 0 ? after.back() : 9);
        ASSERT_EQ(row.position, StagedStep::kPosition + newest + offset + own);
      }
    }
  }
}

struct ChoiceCase {
  int width = 0;
  int candidates = 0;
  int rank = 0;
  bool has_gates = false;
  SampleRow rule = {};
};

void check_choice(Rig& rig, const ChoiceCase& spec) {
  constexpr int kCount = 5;
  constexpr int kRowsEach = 8;
  constexpr int kDrafts = 7;
  const int vocabulary = std::max(spec.width + 3, 1000);
  const std::vector<Drawing> drawings = random_drawings(kCount, 200);
  const StagedStep staged(rig, drawings, spec.rule);
  Random random(spec.width);
  Table logits = random.table((kCount + 1) * kRowsEach, spec.width, 1);
  for (float& logit : logits.values) logit = random.below(500) == 0 ? NAN : 3 * std::atanh(0.999F * logit);
  const Table gates = random.table(logits.rows, std::max(spec.rank, 8), 20);
  const RandomMatrix predecessors({DType::f16}, vocabulary, gates.width, false, 1);
  const RandomMatrix successors({DType::f16}, spec.width, gates.width, false, 2);
  const auto tables = std::pair(rig.load({{{predecessors.stored(), 0, vocabulary}}}, DType::f16),
                                rig.load({{{successors.stored(), 0, spec.width}}}, DType::f16));
  Tokens column_tokens(spec.width);
  std::iota(column_tokens.begin(), column_tokens.end(), 3);
  const Tensor device_logits = rig.input(logits, DType::f32);
  const Tensor device_gates = rig.input(gates, DType::f32);
  const Tensor device_tokens = rig.input(column_tokens);
  const Tensor listed = rig.output(std::vector<TokenLogprob>(std::size_t{kMaxCandidates} * logits.rows));
  const Tensor drafts = rig.output(Table(kCount + 1, kDraftRowWidth), DType::f32);
  const std::vector<Slot> looked_up = rig.read_as<Slot>(staged.outcomes);
  DraftOps& ops = rig.device().draft_ops();
  ops.choose(staged.step, {device_logits.rows, kRowsEach, 0, kDrafts, spec.candidates, device_tokens.as<std::int32_t>(),
                           spec.rank > 0 ? tables.first.get() : nullptr, spec.rank > 0 ? tables.second.get() : nullptr,
                           spec.has_gates ? device_gates.rows : Rows{}, listed.as<TokenLogprob>(), drafts.as<float>()});
  ops.adopt(staged.step, drafts.rows, kDrafts, 4);

  const std::vector<Slot> outcomes = rig.read_as<Slot>(staged.outcomes);
  const std::vector<Slot> slots = rig.read_as<Slot>(staged.slots);
  const Table chosen = rig.read(drafts);
  for (int index = 0; index < kCount; ++index) {
    Tokens wanted = tokens_of(looked_up[index]);
    for (int draft = 0; index != 1 && draft < kDrafts; ++draft) {
      const int row = index * kRowsEach + 1 + draft;
      std::vector<std::pair<double, int>> ranked;
      for (int column = 0; column < spec.width; ++column) {
        if (!std::isnan(logits.at(row, column))) ranked.emplace_back(logits.at(row, column), column);
      }
      std::ranges::sort(ranked, std::greater());
      ranked.resize(spec.candidates);
      for (auto& [score, column] : ranked) {
        for (int i = 0; i < spec.rank; ++i) {
          score += predecessors.weight(wanted[draft], i) * (spec.has_gates ? gates.at(row, i) : 1) *
                   successors.weight(column, i);
        }
      }
      std::ranges::sort(ranked, std::greater());
      if (spec.rule.top_k > 0) ranked.resize(spec.rule.top_k);
      const int draw = StagedStep::kDraw + looked_up[index].gained + draft;
      for (auto& [score, column] : ranked)
        score += spec.rule.temperature * gumbel_noise(spec.rule.seed, draw, column + 3);
      wanted[1 + draft] = std::ranges::max(ranked).second + 3;
      ASSERT_EQ(chosen.at(index, draft), wanted[1 + draft]) << "sequence " << index << ", draft " << draft;
    }
    const bool is_kept = index == 1 || looked_up[index].match >= 4;
    for (const Slot& slot : {outcomes[index], slots[kCount - 1 - index]}) {
      EXPECT_EQ(slot.match, is_kept ? looked_up[index].match : kLearnedDrafts);
      EXPECT_EQ(tokens_of(slot), is_kept ? tokens_of(looked_up[index]) : wanted);
    }
  }
}

TEST_P(Speculation, DraftsAreChosenInTurnFromTheBestLogitsWithTheSamplersNoise) {
  const SampleRow sampled{.seed = 5, .top_k = 10, .temperature = 0.8F};
  for (const ChoiceCase& spec : {ChoiceCase{200, 64},
                                 {5001, 64, 0, false, sampled},
                                 {1030, 16, 256, true},
                                 {GetParam().cuda ? 40000 : 3000, 64, 24, false, sampled},
                                 {64, 1}}) {
    SCOPED_TRACE(spec.width);
    check_choice(rig(), spec);
  }
}

TEST_P(Speculation, ConvolutionsStayWithinBlocksAndColumnsArePlaced) {
  constexpr int kWidth = 1056;
  constexpr int kGroup = 16;
  constexpr int kTaps = 3;
  constexpr int kBlockRows = 5;
  Random random(1);
  const Table input = random.table(3 * kBlockRows, kWidth, 1);
  const Table base = exact_in_every_type(random.table(1, 2 * kTaps * kWidth, 1));
  const Table coefficients = random.table(input.rows, 2 * kTaps * kWidth / kGroup, 1);
  const auto device_base = rig().load_vector(base, DType::f32);
  const Tensor device_input = rig().input(input, DType::f32);
  const Tensor device_coefficients = rig().input(coefficients, DType::f32);
  DraftOps& ops = rig().device().draft_ops();
  for (const DType compute_type : rig().compute_types()) {
    const DType type = rig().device().activation_type(compute_type);
    for (const int side : {0, 1}) {
      Table wanted(input.rows, kWidth, static_cast<float>(side));
      const Tensor output =
          rig().output(side == 0 ? Table(input.rows, kWidth, NAN) : wanted, side == 0 ? type : DType::f32);
      for (int row = 0; row < input.rows; ++row) {
        for (int tap = 0; tap < std::min(kTaps, row % kBlockRows + 1); ++tap) {
          for (int i = 0, at = (side * kTaps + tap) * kWidth; i < kWidth; ++i, ++at) {
            wanted.at(row, i) += (base.at(0, at) + coefficients.at(row, at / kGroup)) * input.at(row - tap, i);
          }
        }
      }
      ops.convolve(device_input.rows,
                   {device_base.get(), device_coefficients.rows, side, kTaps, kGroup, kBlockRows, side == 1},
                   output.rows);
      EXPECT_TRUE(matches(rig().read(output), wanted, Table(input.rows, kWidth, 6 * rounding_error(output.rows.type))));
    }
    Table wanted(input.rows, 3 * kWidth, 2);
    const Tensor wide = rig().output(wanted, type);
    for (int row = 0; row < input.rows; ++row) std::copy_n(&input.at(row, 0), kWidth, &wanted.at(row, kWidth));
    ops.place_columns(device_input.rows, wide.rows, kWidth);
    EXPECT_TRUE(matches_rounded(rig().read(wide), wanted, type, 1));
  }
}

}  // namespace
}  // namespace tailrace::ops
