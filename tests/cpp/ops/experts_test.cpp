#include "device/experts.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

#include "base/error.h"
#include "ops/linear_check.h"
#include "ops/rig.h"
#include "ops/stored.h"

namespace tailrace::ops {
namespace {

TAILRACE_OP_SUITE(ExpertMix);

/// A longer batch repeats these.
constexpr int kExpertRows = 37;

struct ExpertsCase {
  Format format;
  int hidden_size = 0;
  int intermediate_size = 0;
  Routing routing;
  int first = 0;
  int held = routing.experts + (routing.has_shared ? 1 : 0);
  bool shared = false;
  bool accumulate = true;
  Gating gating = Gating::silu;
  /// As gpt-oss's: every matrix has a bias, and the outputs of gate and up alternate.
  bool biased = false;
  /// Whether there are `choice_biases` and `expert_scales`.
  bool has_terms = false;

  bool scores_shared() const { return (shared || routing.has_shared) && routing.gates_shared; }
};

std::vector<double> gemm_of(const RandomMatrix& matrix, const std::vector<double>& rows) {
  const int inputs = matrix.stored()->inputs;
  const int outputs = matrix.stored()->outputs;
  const std::size_t count = rows.size() / inputs;
  std::vector<double> sums(count * outputs);
  for (int output = 0; output < outputs && count > 0; ++output) {
    for (std::size_t row = 0; row < count; ++row) sums[row * outputs + output] = matrix.bias(output);
    for (int input = 0; input < inputs; ++input) {
      const double weight = matrix.weight(output, input);
      for (std::size_t row = 0; row < count; ++row) sums[row * outputs + output] += weight * rows[row * inputs + input];
    }
  }
  return sums;
}

/// A layer with random weights and inputs, and what it should give.
class RandomLayer {
 public:
  explicit RandomLayer(const ExpertsCase& of)
      : case_(of),
        norm_(random_, of.hidden_size, false),
        residual_(random_.table(kExpertRows, of.hidden_size, 3)),
        shared_(random_.table(kExpertRows, of.hidden_size, 0.1F)),
        scores_(random_.table(kExpertRows, of.routing.experts + (of.scores_shared() ? 1 : 0), 2)),
        choice_biases_(random_.table(1, of.routing.experts, 0.3F)),
        expert_scales_(random_.table(1, of.routing.experts, 2)),
        terms_(kExpertRows, of.hidden_size) {
    // Coarse, so that some tie, and skewed, so that experts get anything from no rows to most.
    for (std::size_t index = 0; index < scores_.values.size(); ++index) {
      const auto favour = static_cast<float>(index % scores_.width * 5 % 7);
      scores_.values[index] = std::round(4 * scores_.values[index] + 2 * favour) / 4 - 2;
    }
    for (int row = 0; row < kExpertRows; ++row) ranks_.push_back(ranked(row));
    for (int expert = 0; expert < of.held; ++expert) {
      gate_ups_.emplace_back(of.format, 2 * of.intermediate_size, of.hidden_size, of.biased, 2 * expert);
      downs_.emplace_back(of.format, of.hidden_size, of.intermediate_size, of.biased, 2 * expert + 1);
      add_terms(expert);
    }
  }

  /// Adds the layer to `needs`, and reserves for all that they hold.
  void load(Rig& rig, Needs& needs) {
    std::vector<MatrixSource> gate_ups(case_.held);
    std::vector<MatrixSource> downs(case_.held);
    for (int expert = 0; expert < case_.held; ++expert) {
      gate_ups[expert] = {{{gate_ups_[expert].stored(), 0, 2 * case_.intermediate_size}}, !case_.biased};
      gate_ups[expert].gating = case_.gating;
      downs[expert] = {{{downs_[expert].stored(), 0, case_.hidden_size}}};
    }
    const auto loader = rig.device().create_loader();
    set_ = {case_.routing, case_.hidden_size, case_.first, loader->add_experts(gate_ups, needs.attention.compute_type),
            loader->add_experts(downs, needs.attention.compute_type)};
    loader->load({});
    if (case_.has_terms) {
      if (case_.routing.sigmoid) set_.choice_biases = rig.load_vector(choice_biases_, DType::f32);
      set_.expert_scales = rig.load_vector(expert_scales_, DType::f32);
    }
    loaded_norm_ = rig.load_norm(norm_, DType::f32);
    needs.experts.push_back(&set_);
    if (case_.held > 0) {
      needs.matrices.insert(needs.matrices.end(),
                            {{set_.gate_ups[0].get(), needs.rows}, {set_.downs[0].get(), needs.rows}});
    }
    rig.device().reserve(needs);
  }

  void load(Rig& rig, DType compute_type, int most_rows) {
    Needs needs = small_needs(most_rows, compute_type);
    load(rig, needs);
  }

  Table run(Rig& rig, int rows, bool batch_invariant = false) {
    const Tensor residual = rig.output(residual_, DType::f32, rows);
    const Tensor scores = rig.input(scores_, DType::f32, rows);
    const Tensor shared = rig.input(shared_, DType::f32, rows);
    rig.device().expert_ops().mix(
        residual.rows, set_,
        {&loaded_norm_, scores.rows, case_.shared ? shared.rows : Rows{}, case_.accumulate, batch_invariant});
    return rig.read(residual);
  }

  /// For a row that decodes, one of padding, and a run that crosses from page 2 to page 0.
  void check_log(Rig& rig) const {
    constexpr std::uint16_t kUnwritten = 9999;
    constexpr int kFirstColumn = 3;
    constexpr int kFirstToken = kPageTokens - 5;
    const int width = kFirstColumn + case_.routing.chosen + 1;
    HostBatch host;
    host.add(1, 7, {1});
    host.add_padding();
    host.add(kExpertRows - 2, kFirstToken + kExpertRows - 2, {2, 0});
    std::vector<std::uint16_t> of_rows(std::size_t{1} * kExpertRows * width, kUnwritten);
    std::vector<std::uint16_t> of_pages(std::size_t{3} * kPageTokens * width, kUnwritten);
    const DeviceBatch batch = rig.upload(host);
    const Tensor scores = rig.input(scores_, DType::f32);
    const Tensor rows = rig.output(of_rows);
    const Tensor pages = rig.output(of_pages);
    rig.device().expert_ops().log_routes(batch.batch, set_, scores.rows,
                                         {rows.as<std::uint16_t>(), pages.as<std::uint16_t>(), width}, kFirstColumn);
    for (int row = 0; row < kExpertRows; ++row) {
      const int token = row == 0 ? kPageTokens + 6 : (2 * kPageTokens + kFirstToken + row - 2) % (3 * kPageTokens);
      std::copy_n(ranks_[row].begin(), case_.routing.chosen, &of_rows[row * width + kFirstColumn]);
      if (row != 1) std::copy_n(ranks_[row].begin(), case_.routing.chosen, &of_pages[token * width + kFirstColumn]);
    }
    EXPECT_EQ(rig.read_as<std::uint16_t>(rows), of_rows);
    EXPECT_EQ(rig.read_as<std::uint16_t>(pages), of_pages);
  }

  /// `error` is that of one rounding, relative to a typical value.
  testing::AssertionResult accepts(const Table& got, float error) const {
    Table wanted = terms_;
    Table tolerances(kExpertRows, case_.hidden_size);
    for (int row = 0; row < kExpertRows; ++row) {
      const float* terms = &terms_.at(row, 0);
      const float typical =
          std::sqrt(std::inner_product(terms, terms + case_.hidden_size, terms, 0.0F) / case_.hidden_size);
      const float gate = case_.shared ? static_cast<float>(weight_of(row, case_.routing.experts)) : 0;
      for (int column = 0; column < case_.hidden_size; ++column) {
        wanted.at(row, column) += (case_.accumulate ? residual_.at(row, column) : 0) + gate * shared_.at(row, column);
        tolerances.at(row, column) = 20 * error * typical + 2e-6F;
      }
    }
    const int rows = std::min(got.rows, kExpertRows);
    return matches(got, wanted.slice(0, rows), tolerances.slice(0, rows));
  }

  void spoil_row(int row) {
    std::fill_n(&residual_.at(row, 0), residual_.width, NAN);
    std::fill_n(&scores_.at(row, 0), scores_.width, NAN);
  }

 private:
  /// The row's experts, best first, and only of the groups that it keeps.
  std::vector<int> ranked(int row) const {
    const Routing& routing = case_.routing;
    const auto merit = [&](int expert) {
      const double score = scores_.at(row, expert);
      return routing.sigmoid ? 1 / (1 + std::exp(-score)) + (case_.has_terms ? choice_biases_.at(0, expert) : 0)
                             : score;
    };
    std::vector<int> order(routing.experts);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, {}, [&](int other) { return std::pair(-merit(other), other); });
    const int size = routing.experts / routing.groups;
    std::vector<std::pair<double, int>> groups(routing.groups);
    std::vector<int> seen(routing.groups);
    for (const int expert : order) {
      const int group = expert / size;
      if (seen[group]++ < (routing.sigmoid ? 2 : 1)) groups[group] = {groups[group].first - merit(expert), group};
    }
    std::ranges::sort(groups);
    groups.resize(routing.kept_groups);
    std::erase_if(order, [&](int expert) {
      return std::ranges::count(groups, expert / size, &std::pair<double, int>::second) == 0;
    });
    return order;
  }

  /// Zero if the row does not choose it.
  double weight_of(int row, int expert) const {
    const Routing& routing = case_.routing;
    const auto mass_of = [&](int other) {
      const double power = std::exp(scores_.at(row, other));
      return routing.sigmoid || other == routing.experts ? power / (1 + power) : power;
    };
    if (expert == routing.experts) return routing.gates_shared ? mass_of(expert) : 1;
    const std::span chosen = std::span(ranks_[row]).first(routing.chosen);
    if (std::ranges::count(chosen, expert) == 0) return 0;
    double mass = 0;
    for (int other = 0; other < routing.experts; ++other) {
      if (!routing.renormalized || std::ranges::count(chosen, other) > 0) mass += mass_of(other);
    }
    if (routing.sigmoid && !routing.renormalized) mass = 1;
    return mass_of(expert) / mass * routing.scale * (case_.has_terms ? expert_scales_.at(0, expert) : 1);
  }

  void add_terms(int expert) {
    const Table normed = norm_.apply(residual_);
    std::vector<int> rows;
    std::vector<double> inputs;
    for (int row = 0; row < kExpertRows; ++row) {
      if (weight_of(row, case_.first + expert) == 0) continue;
      rows.push_back(row);
      inputs.insert(inputs.end(), &normed.at(row, 0), &normed.at(row, 0) + case_.hidden_size);
    }
    const std::vector<double> both = gemm_of(gate_ups_[expert], inputs);
    std::vector<double> gated(both.size() / 2);
    for (std::size_t index = 0; index < gated.size(); ++index) {
      const double* gate = &both[index / case_.intermediate_size * case_.intermediate_size + index];
      gated[index] = case_.biased ? gated_value(case_.gating, both[2 * index], both[2 * index + 1])
                                  : gated_value(case_.gating, *gate, gate[case_.intermediate_size]);
    }
    const std::vector<double> results = gemm_of(downs_[expert], gated);
    auto result = results.begin();
    for (const int row : rows) {
      const double weight = weight_of(row, case_.first + expert);
      for (int column = 0; column < case_.hidden_size; ++column)
        terms_.at(row, column) += static_cast<float>(weight * *result++);
    }
  }

  ExpertsCase case_;
  Random random_{7};
  TableNorm norm_;
  Table residual_;
  Table shared_;
  Table scores_;
  Table choice_biases_;
  Table expert_scales_;
  Table terms_;
  std::vector<std::vector<int>> ranks_;
  std::vector<RandomMatrix> gate_ups_;
  std::vector<RandomMatrix> downs_;

  ExpertSet set_;
  Norm loaded_norm_;
};

void check_experts(Rig& rig, const Target& target, const ExpertsCase& of) {
  // A GPU changes kernels after 1 to 8 rows, and its tiles hold up to 160 of one expert's.
  const std::vector<int> counts =
      target.cuda ? std::vector{1, 2, 3, 8, 9, 37, 1, 100, 180, 250, 330, 700} : std::vector{1, 3, 40};
  RandomLayer layer(of);
  for (const DType type : rig.compute_types()) {
    layer.load(rig, type, counts.back());
    const bool in_8_bits = target.is_vector() && of.format.group_size > 0 && !is_8_bit(of.format.packing);
    const float error = in_8_bits ? 0.008F : rounding_error(rig.device().activation_type(type));
    for (const int rows : counts) {
      EXPECT_TRUE(layer.accepts(layer.run(rig, rows), error))
          << rows << " rows of " << of.hidden_size << " through " << of.intermediate_size << " in " << name_of(type);
    }
  }
}

TEST_P(ExpertMix, Dense) {
  check_experts(rig(), GetParam(), {{DType::bf16}, 200, 72, {70, 4, false}});
  check_experts(rig(), GetParam(), {{DType::f16}, 328, 344, {5, 2, true}});
}

TEST_P(ExpertMix, FourBit) {
  check_experts(rig(), GetParam(), {{DType::f16, 128}, 384, 256, {8, 3, true}});
  check_experts(rig(), GetParam(), {{DType::f16, 32, WeightFormat::gptq, 1}, 160, 96, {60, 4, false}});
}

TEST_P(ExpertMix, Fp8) {
  check_experts(rig(), GetParam(), {{DType::f32, 128, WeightFormat::fp8, 0, 128}, 256, 384, {9, 2, true}});
  check_experts(rig(), GetParam(), {{DType::f32, 32, WeightFormat::fp8}, 160, 96, {20, 3, false}});
}

TEST_P(ExpertMix, Fp4AndInt8) {
  check_experts(rig(), GetParam(), {kMxfp4, 320, 96, {6, 2, true}});
  check_experts(rig(), GetParam(), {kNvfp4, 160, 192, {9, 3, false}});
  check_experts(rig(), GetParam(), {kInt8Rows, 160, 96, {5, 2, true}});
}

TEST_P(ExpertMix, ScatteredGroups) {
  const Format format{.group_size = 64, .packing = WeightFormat::gptq, .scatter = Scatter::apart};
  check_experts(rig(), GetParam(), {format, 320, 192, {10, 3, true}, 2, 7});
}

TEST_P(ExpertMix, ASharedExpertAmongThem) {
  check_experts(rig(), GetParam(), {{DType::f32, 128, WeightFormat::fp8, 0, 128}, 256, 128, {70, 8, true, true}});
  check_experts(rig(), GetParam(), {{DType::f16}, 64, 32, {kMaxGroupedExperts, kMaxChosenExperts - 1, false, true}});
}

TEST_P(ExpertMix, BiasesAndOtherGatings) {
  for (const Format& format : {Format{DType::bf16}, Format{DType::f16, 32}}) {
    check_experts(rig(), GetParam(),
                  {.format = format,
                   .hidden_size = 288,
                   .intermediate_size = 160,
                   .routing = {12, 4, true},
                   .first = 1,
                   .held = 9,
                   .gating = Gating::clamped,
                   .biased = true});
  }
  check_experts(rig(), GetParam(),
                {.format = {DType::f32, 64, WeightFormat::fp8},
                 .hidden_size = 128,
                 .intermediate_size = 192,
                 .routing = {20, 8, true},
                 .accumulate = false,
                 .gating = Gating::gelu_tanh,
                 .has_terms = true});
}

TEST_P(ExpertMix, SigmoidsAndGroups) {
  for (const Routing& routing :
       {Routing{.experts = 40,
       .chosen = 4,
       .renormalized = true,
       .has_shared = true,
       .gates_shared = false,
       .sigmoid = true,
       .scale = 1.8F},
        Routing{.experts = 256,
        .chosen = 8,
        .renormalized = true,
        .gates_shared = false,
        .sigmoid = true,
        .groups = 8,
        .kept_groups = 4},
        Routing{.experts = 384, .chosen = 5, .sigmoid = true, .groups = kMaxExpertGroups, .kept_groups = 1},
        Routing{.experts = 160, .chosen = 6, .gates_shared = false, .groups = 8, .kept_groups = 3, .scale = 16}}) {
    check_experts(rig(), GetParam(),
                  {.format = {DType::f16},
                   .hidden_size = 64,
                   .intermediate_size = 16,
                   .routing = routing,
                   .shared = !routing.has_shared,
                   .has_terms = true});
  }
}

TEST_P(ExpertMix, MoreExpertsThanRegistersHold) {
  check_experts(rig(), GetParam(), {{DType::f16}, 32, 16, {kMaxExperts, 8, true}});
  check_experts(rig(), GetParam(), {{DType::bf16}, 32, 16, {kMaxGroupedExperts + 1, kMaxChosenExperts, false}});
}

TEST_P(ExpertMix, MostExpertsAndChoices) {
  check_experts(rig(), GetParam(), {{DType::f16, 64}, 64, 64, {kMaxGroupedExperts, kMaxChosenExperts, true}});
  check_experts(rig(), GetParam(), {{DType::f16}, 8, 8, {1, 1, false}});
}

TEST_P(ExpertMix, LongRowsAndManyPanels) {
  if (!GetParam().cuda) GTEST_SKIP() << "These sizes mean something only to a GPU's kernels.";
  check_experts(rig(), GetParam(), {{DType::f16, 128}, 2048, 768, {128, 8, true}, 30, 12});
  check_experts(rig(), GetParam(), {{DType::f16, 128}, 4480, 128, {16, 2, true}, 0, 6});
  check_experts(rig(), GetParam(), {{DType::f16}, 128, 4200, {4, 2, true}});
}

TEST_P(ExpertMix, OneRanksShare) {
  check_experts(rig(), GetParam(), {{DType::f16, 64}, 192, 64, {48, 3, false}, 17, 14, true, false});
  check_experts(rig(), GetParam(), {{DType::f16}, 64, 32, {4, 2, true}, 4, 0, true, true});
}

TEST_P(ExpertMix, LogsTheChoicesAmongAllTheLayersExperts) {
  for (const Routing& routing :
       {Routing{70, 4}, Routing{kMaxExperts, kMaxChosenExperts},
        Routing{.experts = 256, .chosen = 8, .sigmoid = true, .groups = 8, .kept_groups = 4}}) {
    RandomLayer layer({.format = {DType::f16},
                       .hidden_size = 32,
                       .intermediate_size = 16,
                       .routing = routing,
                       .first = 5,
                       .held = 2,
                       .has_terms = true});
    layer.load(rig(), DType::f16, kExpertRows);
    layer.check_log(rig());
  }
}

TEST_P(ExpertMix, RowsIgnoreTheirBatch) {
  for (const Format& format : {Format{DType::bf16}, Format{DType::f16, 128}}) {
    RandomLayer layer({format, 256, 128, {6, 2, true}});
    const int most = GetParam().cuda ? 600 : 40;
    layer.load(rig(), format.type, most);
    const Table all = layer.run(rig(), most, true);
    EXPECT_TRUE(equals(all, all.slice(0, kExpertRows)));
    for (const int rows : {1, 2, 20, 37}) EXPECT_TRUE(equals(layer.run(rig(), rows, true), all.slice(0, rows))) << rows;
  }
}

TEST_P(ExpertMix, NaNStaysInItsRow) {
  RandomLayer layer({{DType::f16, 128}, 128, 128, {16, 2, true}});
  layer.load(rig(), DType::f16, 30);
  const std::vector<Table> clean = {layer.run(rig(), 2), layer.run(rig(), 30)};
  layer.spoil_row(0);
  for (const Table& before : clean) {
    const Table after = layer.run(rig(), before.rows);
    EXPECT_TRUE(std::isnan(after.at(0, 0)));
    EXPECT_TRUE(equals(after.slice(1, before.rows - 1), before.slice(1, before.rows - 1)));
  }
}

TEST_P(ExpertMix, LayersOfOtherSizesShareScratchThatHoldsTheReservedRows) {
  constexpr int kRows = 40;
  RandomLayer large({{DType::f16}, 128, 96, {16, 4, true}});
  RandomLayer small({{DType::f16}, 64, 128, {40, 2, false}});
  Needs needs = small_needs(kRows, DType::f16);
  large.load(rig(), needs);
  small.load(rig(), needs);
  // This leaves NaN all over the scratch memory.
  for (int row = 0; row < kExpertRows; ++row) large.spoil_row(row);
  for (const int rows : {kRows, 1, 9}) {
    large.run(rig(), kRows);
    EXPECT_TRUE(small.accepts(small.run(rig(), rows), rounding_error(rig().device().activation_type(DType::f16))))
        << rows;
  }
  EXPECT_THROW(large.run(rig(), 2 * kRows), InvalidArgumentError);
}

}  // namespace
}  // namespace tailrace::ops
