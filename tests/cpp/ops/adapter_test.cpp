#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "base/error.h"
#include "device/adapters.h"
#include "ops/rig.h"
#include "ops/stored.h"

namespace tailrace::ops {
namespace {

enum class Use : std::uint8_t { written, gated, added };

struct LoraCase {
  Use use;
  int inputs;
  std::vector<int> part_outputs;
  /// One for each of the caller's adapters. Its later parts have ranks one lower each, and the third lacks the first.
  std::vector<int> ranks;
  int rows;
  /// The matrix takes the stored inputs from here on.
  int first_input = 0;
  /// Of the image adapter, in every part.
  int image_rank = 0;
  float image_scale = 1;
  /// The adapted one, and one that makes its input.
  bool has_matrices = false;

  int outputs() const { return std::accumulate(part_outputs.begin(), part_outputs.end(), 0); }
};

/// A matrix's adapters on a device, and the same in plain numbers.
class Trial {
 public:
  Trial(Rig& rig, const LoraCase& shape, DType compute_type)
      : rig_(rig), shape_(shape), compute_type_(compute_type), type_(rig.device().activation_type(compute_type)) {
    LoraParts parts;
    int first_column = 0;
    for (const int outputs : shape.part_outputs) {
      const auto part = static_cast<int>(parts.size());
      parts.push_back({outputs, std::vector<LoraTerm>(kFirstLora + shape.ranks.size())});
      std::vector<LoraTerm>& terms = parts.back().terms;
      if (shape.image_rank > 0) terms[kImageAdapter] = add_term(kImageAdapter, shape.image_rank, first_column, outputs);
      for (int adapter = 0; adapter < std::ssize(shape.ranks); ++adapter) {
        const int rank = adapter == 2 && part == 0 ? 0 : shape.ranks[adapter] - part;
        if (rank > 0) terms[kFirstLora + adapter] = add_term(kFirstLora + adapter, rank, first_column, outputs);
      }
      first_column += outputs;
    }
    const auto loader = rig.device().create_loader();
    // A second set shows that each finds its own weights.
    other_set_ = loader->add_lora({parts.back()}, compute_type);
    set_ = loader->add_lora(parts, compute_type);
    if (shape.has_matrices) {
      const auto add_matrix = [&](int outputs, int inputs, bool gated) {
        return loader->add_matrix({{{RandomMatrix(kAwq128, outputs, inputs, false, 1).stored(), 0, outputs}}, gated},
                                  compute_type);
      };
      earlier_ = add_matrix(shape.inputs, shape.inputs, false);
      matrix_ = add_matrix(shape.outputs(), shape.inputs, shape.use == Use::gated);
    }
    loader->load(nullptr);
    Needs needs = small_needs(shape.rows, compute_type);
    other_set_->declare(needs);
    set_->declare(needs);
    if (shape.has_matrices)
      needs.matrices.insert(needs.matrices.end(), {{earlier_.get(), shape.rows}, {matrix_.get(), shape.rows}});
    rig.device().reserve(needs);
  }

  Table random_rows(int width) { return exact_in_every_type(random_.table(shape_.rows, width, 1)); }

  /// Any of the adapters, or none.
  std::vector<BatchRow> random_batch() {
    std::vector<BatchRow> rows(shape_.rows);
    for (BatchRow& row : rows) row.adapter = random_.below(static_cast<int>(shape_.ranks.size()) + 2) - 1;
    rows.front().adapter = kFirstLora;
    return rows;
  }

  /// Image rows in `runs`, among rows with any of the caller's adapters or none.
  std::vector<BatchRow> image_batch(const std::vector<RowSpan>& runs) {
    std::vector<BatchRow> rows(shape_.rows);
    for (BatchRow& row : rows) {
      const int adapter = random_.below(kFirstLora + static_cast<int>(shape_.ranks.size()));
      row.adapter = adapter == kImageAdapter ? -1 : adapter;
    }
    for (const RowSpan& span : runs) std::fill_n(&rows[span.first], span.count, BatchRow{.adapter = kImageAdapter});
    return rows;
  }

  /// One result for each batch, all from one CUDA graph if `as_graph`. Only added terms start from `old`.
  std::vector<Table> run(const Table& input, const Table& old, const std::vector<std::vector<BatchRow>>& batches,
                         bool as_graph = false, std::span<const RowSpan> image_runs = {}) {
    const int width = shape_.outputs() / (shape_.use == Use::gated ? 2 : 1);
    const Tensor given = rig_.input(input, type_);
    const Tensor rows = rig_.input(batches.front());
    const Tensor first = rig_.output(input.rows, width, shape_.use == Use::added ? DType::f32 : type_);
    const Tensor second = rig_.output(input.rows, width, type_);
    const auto enqueue = [&] {
      AdapterOps& adapters = rig_.device().adapter_ops();
      adapters.plan(rows.as<BatchRow>(), input.rows, image_runs);
      if (shape_.use == Use::added) {
        adapters.add_terms(*set_, given.rows, first.rows);
      } else {
        adapters.write_terms(*set_, given.rows, first.rows, shape_.use == Use::gated ? second.rows : Rows{});
      }
    };
    std::vector<Table> results;
    for (const std::vector<BatchRow>& batch : batches) {
      rig_.write(rows, batch);
      if (shape_.use == Use::added) rig_.write(first, old.values);
      as_graph ? rig_.device().run_graph(1, enqueue) : enqueue();
      const std::array halves = {rig_.read(first), rig_.read(second)};
      Table& result = results.emplace_back(input.rows, shape_.outputs());
      for (int row = 0; row < result.rows; ++row) {
        for (int at = 0; at < result.width; ++at) result.at(row, at) = halves[at / width].at(row, at % width);
      }
    }
    return results;
  }

  /// A GEMM, the terms and their own GEMM: as one CUDA graph, or with a wait after each.
  Table run_between_gemms(const Table& input, const Table& old, const std::vector<BatchRow>& batch,
                          std::uint64_t graph) {
    const bool adds = shape_.use == Use::added;
    const Tensor given = rig_.input(input, type_);
    const Tensor rows = rig_.input(batch);
    const Tensor middle = rig_.output(input.rows, shape_.inputs, type_);
    const Tensor addend = rig_.output(input.rows, old.width, type_);
    const Tensor up_addend = rig_.output(input.rows, old.width, type_);
    const Tensor output = rig_.output(old, adds ? DType::f32 : type_);
    Device& device = rig_.device();
    const auto enqueue = [&] {
      device.adapter_ops().plan(rows.as<BatchRow>(), input.rows, {});
      device.linear(given.rows, *earlier_, middle.rows, {});
      if (graph == 0) rig_.read(middle);
      const LinearOptions options{.accumulate = adds,
                                  .addend = adds ? Rows{} : addend.rows,
                                  .up_addend = shape_.use == Use::gated ? up_addend.rows : Rows{}};
      if (adds) {
        device.adapter_ops().add_terms(*set_, middle.rows, output.rows);
      } else {
        device.adapter_ops().write_terms(*set_, middle.rows, options.addend, options.up_addend);
      }
      if (graph == 0) rig_.read(middle);
      device.linear(middle.rows, *matrix_, output.rows, options);
    };
    graph == 0 ? enqueue() : device.run_graph(graph, enqueue);
    return rig_.read(output);
  }

  testing::AssertionResult is_right(const Table& got, const Table& input, const Table& old,
                                    const std::vector<BatchRow>& batch) const {
    Table wanted = shape_.use == Use::added ? old : Table(got.rows, got.width);
    Table tolerances(got.rows, got.width);
    for (const Term& term : terms_) {
      for (int row = 0; row < got.rows; ++row) {
        if (batch[row].adapter == term.adapter) expect_term(term, input, row, wanted, tolerances);
      }
    }
    return matches(got, wanted, tolerances);
  }

 private:
  struct Term {
    int adapter;
    int first_column;
    float scale;
    Table lora_a;
    Table lora_b;
  };

  LoraTerm add_term(int adapter, int rank, int first_column, int outputs) {
    const int stored_inputs = shape_.first_input + shape_.inputs;
    const float scale = adapter == kImageAdapter ? shape_.image_scale : random_.uniform(0.1F, 2);
    const Term& term = terms_.emplace_back(Term{adapter, first_column, scale,
                                                exact_in_every_type(random_.table(rank, stored_inputs, 1)),
                                                exact_in_every_type(random_.table(outputs, rank, 1))});
    const auto stored = [&](const Table& weights) {
      const auto matrix = std::make_shared<StoredMatrix>();
      matrix->outputs = weights.rows;
      matrix->inputs = weights.width;
      matrix->weight = store(weights, random_.pick({DType::f32, DType::f16, DType::bf16}));
      return MatrixSlice{matrix, 0, weights.rows};
    };
    return {{.slices = {stored(term.lora_a)}, .first_input = shape_.first_input, .input_count = shape_.inputs},
            {.slices = {stored(term.lora_b)}},
            term.scale};
  }

  /// The low-rank row may be rounded to the compute type, and the result is rounded to its own.
  void expect_term(const Term& term, const Table& input, int row, Table& wanted, Table& tolerances) const {
    // A GPU may round the image adapter's both before and after its scale.
    const double roundings = term.adapter == kImageAdapter ? 3 : 2;
    std::vector<double> low_rank(term.lora_a.rows);
    for (int rank = 0; rank < term.lora_a.rows; ++rank) {
      for (int at = 0; at < input.width; ++at) {
        low_rank[rank] += double{term.lora_a.at(rank, shape_.first_input + at)} * input.at(row, at);
      }
    }
    for (int output = 0; output < term.lora_b.rows; ++output) {
      double sum = 0;
      double magnitude = 1;
      for (int rank = 0; rank < term.lora_b.width; ++rank) {
        sum += term.lora_b.at(output, rank) * low_rank[rank];
        magnitude += std::abs(term.lora_b.at(output, rank) * low_rank[rank]);
      }
      wanted.at(row, term.first_column + output) += static_cast<float>(term.scale * sum);
      tolerances.at(row, term.first_column + output) =
          static_cast<float>(roundings * term.scale * magnitude * rounding_error(compute_type_));
    }
  }

  Rig& rig_;
  LoraCase shape_;
  DType compute_type_;
  DType type_;
  Random random_{7};
  std::vector<Term> terms_;
  std::shared_ptr<const LoraSet> other_set_;
  std::shared_ptr<const LoraSet> set_;
  std::shared_ptr<const Matrix> earlier_;
  std::shared_ptr<const Matrix> matrix_;
};

const std::vector<LoraCase>& lora_cases() {
  static const std::vector<LoraCase> all = {
      {Use::written, 8, {8}, {1}, 1},
      {Use::written, 1096, {1064, 72, 40}, {16, 3, 8, 0}, 19},
      {Use::written, 200, {296, 24, 24}, {32, 5, 17}, 70, 64},
      {Use::written, 136, {264}, {150, 2, 9, 48}, 37},
      {Use::gated, 264, {1048, 1048}, {16, 16, 4}, 16},
      {Use::gated, 72, {2 * 280}, {24, 7}, 450},
      {Use::added, 17416, {40}, {16, 12}, 9},
      {Use::added, 2056, {520}, {72, 1, 1, 33}, 41, 32},
      {Use::added, 64, {72}, std::vector<int>(40, 4), 1100},
      // So many blocks wait that they draw their numbers.
      {Use::added, 64, {1288}, std::vector<int>(40, 4), 1100},
      {Use::written, 64, {1032, 1032, 1032}, std::vector<int>(40, 4), 700},
  };
  return all;
}

TAILRACE_OP_SUITE(Adapters);

TEST_P(Adapters, GiveEachRowItsOwnTermsInAGraph) {
  for (const DType compute_type : rig().compute_types()) {
    for (const LoraCase& shape : lora_cases()) {
      Trial trial(rig(), shape, compute_type);
      const Table input = trial.random_rows(shape.inputs);
      const Table old = trial.random_rows(shape.outputs());
      const std::vector<std::vector<BatchRow>> batches = {trial.random_batch(),
                                                          std::vector<BatchRow>(shape.rows, {.adapter = kFirstLora}),
                                                          std::vector<BatchRow>(shape.rows), trial.random_batch()};
      const std::vector<Table> results = trial.run(input, old, batches, true);
      for (std::size_t index = 0; index < batches.size(); ++index) {
        EXPECT_TRUE(trial.is_right(results[index], input, old, batches[index]))
            << name_of(compute_type) << ", " << shape.inputs << " inputs, batch " << index;
      }
    }
  }
}

TEST_P(Adapters, KeepARowsBitsInAnyCompany) {
  for (const LoraCase& shape : lora_cases()) {
    Trial trial(rig(), shape, DType::f16);
    Table input = trial.random_rows(shape.inputs);
    const Table old = trial.random_rows(shape.outputs());
    const std::vector<BatchRow> batch = trial.random_batch();
    // A row that has overflowed spoils no other.
    if (shape.rows > 1) input.at(1, 0) = NAN;
    const Table together = trial.run(input, old, {batch}).front();
    for (int row = 0; row < shape.rows; row += std::max(2, shape.rows / 8 * 2)) {
      const Table alone = trial.run(input.slice(row, 1), old.slice(row, 1), {{batch[row]}}).front();
      EXPECT_TRUE(equals(alone, together.slice(row, 1))) << shape.inputs << " inputs, row " << row;
    }
  }
}

void check_image_adapter(Rig& rig, const LoraCase& shape, DType compute_type) {
  SCOPED_TRACE(concat(name_of(compute_type), ", ", shape.inputs, " inputs, image rank ", shape.image_rank, ", scale ",
                      shape.image_scale, ", beside ", shape.ranks.size(), " adapters"));
  Trial trial(rig, shape, compute_type);
  const Table old = trial.random_rows(shape.outputs());
  // Runs for a GEMV and for a GEMM, with gaps between them and at either end; then no gap, and no run.
  const std::vector<std::vector<RowSpan>> layouts = {
      {{3, 1}, {5, 7}, {20, 40}, {61, shape.rows - 70}}, {{0, 9}, {shape.rows - 1, 1}}, {{0, shape.rows}}, {}};
  for (const std::vector<RowSpan>& runs : layouts) {
    const std::vector<BatchRow> batch = trial.image_batch(runs);
    Table input = trial.random_rows(shape.inputs);
    // An adapter may overflow on rows that it was not trained for.
    for (int row = 0; row < shape.rows; ++row) {
      if (batch[row].adapter < 0) input.at(row, row % shape.inputs) = INFINITY;
    }
    EXPECT_TRUE(trial.is_right(trial.run(input, old, {batch}, false, runs).front(), input, old, batch))
        << runs.size() << " runs";
  }
}

TEST_P(Adapters, GiveImageRowsTheImageAdaptersTerms) {
  const int long_rows = GetParam().cuda ? 700 : 100;
  for (const DType compute_type : rig().compute_types()) {
    for (const std::vector<int>& ranks : {std::vector<int>{}, {16, 5}}) {
      for (const LoraCase& shape : {LoraCase{Use::written, 136, {264}, ranks, long_rows, 0, 256, 1},
                                    {Use::gated, 128, {152, 152}, ranks, long_rows, 0, 256, 2},
                                    {Use::added, 264, {128}, ranks, long_rows, 32, 256, 2},
                                    {Use::written, 8, {24}, ranks, 2049, 0, 8, 0.3F},
                                    {Use::gated, 64, {64, 64}, ranks, 257, 0, 16, 1},
                                    {Use::added, 72, {40}, ranks, 257, 0, 8, 1}}) {
        check_image_adapter(rig(), shape, compute_type);
      }
    }
  }
}

TEST_P(Adapters, AGemmBesideTheTermsSeesThemAndItsInput) {
  if (!GetParam().cuda) GTEST_SKIP() << "A CPU finishes each op before the next.";
  for (const Use use : {Use::written, Use::gated, Use::added}) {
    for (const int rows : {16, 100}) {
      const std::vector<int> parts = use == Use::gated ? std::vector{8192, 8192} : std::vector{2048};
      const LoraCase shape{
          .use = use, .inputs = 2048, .part_outputs = parts, .ranks = {16, 8}, .rows = rows, .has_matrices = true};
      Trial trial(rig(), shape, DType::bf16);
      for (std::uint64_t graph = 1; graph <= 3; ++graph) {
        const Table input = trial.random_rows(shape.inputs);
        const Table old = trial.random_rows(parts.front());
        const std::vector<BatchRow> batch = trial.random_batch();
        EXPECT_TRUE(
            equals(trial.run_between_gemms(input, old, batch, graph), trial.run_between_gemms(input, old, batch, 0)))
            << rows;
      }
    }
  }
}

}  // namespace
}  // namespace tailrace::ops
