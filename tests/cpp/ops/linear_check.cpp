#include "ops/linear_check.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <numbers>
#include <numeric>
#include <optional>

#include "base/error.h"

namespace tailrace::ops {
namespace {

constexpr std::array kRowCounts{1,  2,  3,  4,   5,   8,   9,   16,  17,  24,   32,  33,
                                48, 64, 65, 127, 128, 129, 256, 257, 513, 1025, 2049};
/// Inputs repeat after this many rows, which keeps the oracle cheap. No tile's size is a multiple of it.
constexpr int kDistinctRows = 61;
constexpr float kAddendBound = 2;

std::string describe(const LinearCase& spec) {
  std::string text =
      concat(describe(spec.format), ", inputs ", spec.inputs, " from ", spec.first_input, ", stored outputs");
  for (const int outputs : spec.stored_outputs) text += concat(' ', outputs);
  for (const SliceSpec& slice : spec.slices) {
    text += concat(", slice ", slice.stored, '[', slice.first_output, ", +", slice.outputs, ']');
  }
  unsigned flag = 1;
  for (const char* name : {"gated", "biased", "normed", "accumulated", "f32 output", "planted", "centred", "scaled",
                           "addend", "whole steps", "by GELU", "clamped"}) {
    if ((spec.flags & flag) != 0) text += concat(", ", name);
    flag <<= 1U;
  }
  if (spec.activation != Activation::none) text += concat(", activation ", static_cast<int>(spec.activation));
  return text;
}

float activated(Activation activation, double x) {
  double share = 1;
  if (activation == Activation::gelu) share = (1 + std::erf(x / std::numbers::sqrt2)) / 2;
  if (activation == Activation::gelu_tanh) share = (1 + std::tanh(0.7978845608028654 * x * (1 + 0.044715 * x * x))) / 2;
  if (activation == Activation::quick_gelu) share = (1 + std::tanh(0.851 * x)) / 2;
  return static_cast<float>(x * share);
}

/// The length of the errors of rounding a row to 8 bits group by group. Spikes must cost their groups nothing.
float error_in_8_bits(const float* row, int inputs, int group_size) {
  const auto add_magnitude = [](float sum, float value) { return sum + std::fabs(value); };
  const float spike = 32 * std::accumulate(row, row + inputs, 0.0F, add_magnitude) / static_cast<float>(inputs);
  float squares = 0;
  for (int first = 0; first < inputs; first += group_size) {
    float peak = 0;
    for (int i = first; i < first + group_size; ++i)
      peak = std::max(peak, std::fabs(row[i]) > spike ? 0 : std::fabs(row[i]));
    squares += static_cast<float>(group_size) * peak * peak / (127 * 127 * 12);
  }
  return std::sqrt(squares);
}

/// One case's data, and its answers.
class LinearProblem {
 public:
  explicit LinearProblem(const LinearCase& spec) : spec_(spec), slices_(spec.slices) {
    for (const int outputs : spec.stored_outputs) {
      const auto index = static_cast<int>(matrices_.size());
      matrices_.emplace_back(spec.format, outputs, std::max(spec.inputs, spec.stored_inputs),
                             has(kBiased) && index != 1, index + 1);
      if (spec.slices.empty()) slices_.push_back({index, 0, outputs});
    }
    Random random(spec.inputs);
    input_ = random.table(kDistinctRows, spec.inputs, has(kPlanted) ? 1 : 4);
    for (int row = 0; row < kDistinctRows; ++row) {
      if (has(kPlanted)) {
        for (const int channel : {1, spec.inputs / 2, spec.inputs - 1}) input_.at(row, channel) *= 1000;
      }
      // The small rows make epsilon matter, and the large ones, when planted, overflow fp16.
      const float scale = has(kNormed) ? random.pick({0.002F, 1.0F, 100.0F}) : 1;
      for (int column = 0; column < spec.inputs; ++column)
        input_.at(row, column) = (input_.at(row, column) + (has(kCentred) ? 5 : 0)) * scale;
    }
    if (!has(kNormed)) input_ = exact_in_every_type(input_);
    if (has(kWholeSteps)) input_ = exact_in_8_bits(random, kDistinctRows, spec.inputs);
    norm_ = TableNorm(random, spec.inputs, has(kCentred));
    initial_ = random.table(kDistinctRows, source(false).stacked_outputs(), 3);
    const int outputs = initial_.width / (has(kGated) ? 2 : 1);
    if (has(kScaled)) scales_ = exact_in_every_type(random.table(1, outputs, 2));
    for (int i = 0; has(kAddend) && i < initial_.width / outputs; ++i) {
      addends_.push_back(exact_in_every_type(random.table(kDistinctRows, outputs, kAddendBound)));
    }
  }

  bool has(unsigned flags) const { return (spec_.flags & flags) != 0; }

  Gating gating() const { return has(kGeluGated) ? Gating::gelu_tanh : has(kClamped) ? Gating::clamped : Gating::silu; }

  MatrixSource source(bool gated) const {
    MatrixSource source{.slices = {},
                        .gated = gated,
                        .first_input = spec_.first_input,
                        .input_count = spec_.inputs,
                        .gating = gating()};
    for (const SliceSpec& slice : slices_) {
      source.slices.push_back({matrices_[slice.stored].stored(), slice.first_output, slice.outputs});
    }
    return source;
  }

  /// A device made ready to run the case.
  struct Loaded {
    Rig& rig;
    DType activation_type;
    std::shared_ptr<const Matrix> matrix;
    Norm norm = {};
    std::shared_ptr<const Vector> scales = nullptr;
    /// Whether to leave out all that follows the bias.
    bool bare = false;
  };

  Loaded load(Rig& rig, DType compute_type, int most_rows, bool bare = false) const {
    Loaded loaded{.rig = rig,
                  .activation_type = rig.device().activation_type(compute_type),
                  .matrix = rig.load(source(has(kGated) && !bare), compute_type),
                  .bare = bare};
    if (has(kNormed)) loaded.norm = rig.load_norm(norm_, spec_.format.type);
    if (has(kScaled)) loaded.scales = rig.load_vector(scales_, spec_.format.type);
    Needs needs = small_needs(most_rows, compute_type);
    needs.matrices = {{loaded.matrix.get(), most_rows}};
    rig.device().reserve(needs);
    return loaded;
  }

  Table run(const Loaded& loaded, int rows) const {
    Rig& rig = loaded.rig;
    LinearOptions options{.norm = has(kNormed) ? &loaded.norm : nullptr};
    std::vector<Tensor> addends;
    if (!loaded.bare) {
      options.accumulate = has(kAccumulated);
      options.activation = spec_.activation;
      options.output_scale = loaded.scales.get();
      for (const Table& addend : addends_) addends.push_back(rig.input(addend, loaded.activation_type, rows));
      if (has(kAddend)) options.addend = addends.front().rows;
      if (has(kAddend) && has(kGated)) options.up_addend = addends.back().rows;
    }
    const Tensor input = rig.input(input_, has(kNormed) ? DType::f32 : loaded.activation_type, rows);
    const DType output_type = has(kWideOutput) ? DType::f32 : loaded.activation_type;
    const Tensor output = options.accumulate ? rig.output(initial_, DType::f32, rows)
                                             : rig.output(rows, loaded.matrix->outputs(), output_type);
    rig.device().linear(input.rows, *loaded.matrix, output.rows, options);
    return rig.read(output);
  }

  /// The biased products of the stacked outputs, and nothing more.
  const Table& plain_products() {
    if (!plain_products_) plain_products_ = run(load(oracle(), DType::f16, kDistinctRows, true), kDistinctRows);
    return *plain_products_;
  }

  Table defined_products() const {
    const Table input = multiplied_input();
    Table products(kDistinctRows, initial_.width);
    int column = 0;
    for (const SliceSpec& slice : slices_) {
      test_threads().for_each(slice.outputs, [&](int index, int /*thread*/) {
        const RandomMatrix& matrix = matrices_[slice.stored];
        std::vector<double> weights(input.width);
        for (int i = 0; i < input.width; ++i)
          weights[i] = matrix.weight(slice.first_output + index, spec_.first_input + i);
        for (int row = 0; row < kDistinctRows; ++row) {
          const double bias = matrix.bias(slice.first_output + index);
          products.at(row, column + index) =
              static_cast<float>(std::inner_product(weights.begin(), weights.end(), &input.at(row, 0), bias));
        }
      });
      column += slice.outputs;
    }
    return products;
  }

  /// The output and its tolerances. A device may round each input, scale, weight and sum to the activation type. The
  /// terms' errors add as squares, so the bound goes by the input's length; it is some nine standard deviations.
  std::pair<Table, Table> expect(const Table& products, const Target& target, DType precision) const {
    const float error = rounding_error(precision);
    const bool is_in_8_bits =
        target.is_vector() && spec_.format.group_size > 0 && !is_8_bit(spec_.format.packing) && !has(kWholeSteps);
    const Table input = multiplied_input();
    const int rounded_together = spec_.format.scatter == Scatter::none ? source(false).group_size() : input.width;
    Table wanted(kDistinctRows, products.width / (has(kGated) ? 2 : 1));
    Table tolerances = wanted;
    for (int row = 0; row < kDistinctRows; ++row) {
      const float* values = &input.at(row, 0);
      const float length = std::sqrt(std::inner_product(values, values + input.width, values, 0.0F));
      const float lost = is_in_8_bits ? error_in_8_bits(values, input.width, rounded_together) : 0;
      const auto tolerance_of = [&](float product) {
        const float bias_bound = (has(kBiased) ? 1 : 0) + (has(kAddend) ? kAddendBound : 0);
        return (4 * error * length + 5 * lost) * RandomMatrix::weight_bound(input.width) +
               error * (2 * std::fabs(product) + bias_bound);
      };
      for (int column = 0; column < wanted.width; ++column) {
        const auto product = [&](int half) {
          return products.at(row, half * wanted.width + column) + (has(kAddend) ? addends_[half].at(row, column) : 0);
        };
        float value = product(0);
        float tolerance = tolerance_of(value);
        if (has(kGated)) {
          constexpr float kSteepestGate = 1.13F;
          const float offset = has(kClamped) ? 1 : 0;
          const float up = product(1);
          const auto activation = static_cast<float>(gated_value(gating(), value, 1 - offset));
          tolerance = kSteepestGate * tolerance * (std::fabs(up) + offset + tolerance_of(up)) +
                      std::fabs(activation) * tolerance_of(up);
          value = static_cast<float>(gated_value(gating(), value, up));
        }
        constexpr float kSteepestGelu = 1.2F;
        if (spec_.activation != Activation::none) tolerance *= kSteepestGelu;
        value = activated(spec_.activation, value);
        if (has(kScaled)) {
          value *= scales_.at(0, column);
          tolerance *= std::fabs(scales_.at(0, column));
        }
        if (has(kAccumulated)) value += initial_.at(row, column);
        wanted.at(row, column) = value;
        tolerances.at(row, column) = tolerance + rounding_error(DType::f32) * std::fabs(value);
      }
    }
    return {wanted, tolerances};
  }

 private:
  Table multiplied_input() const { return has(kNormed) ? norm_.apply(input_) : input_; }

  LinearCase spec_;
  std::vector<SliceSpec> slices_;
  std::vector<RandomMatrix> matrices_;
  Table input_;
  TableNorm norm_;
  Table scales_;
  /// The gate's, then the up projection's.
  std::vector<Table> addends_;
  Table initial_;
  std::optional<Table> plain_products_;
};

/// As many row counts as the target runs and checks quickly; none if even the oracle would be slow here.
std::vector<int> row_counts(const Target& target, const LinearCase& spec) {
  if (!spec.row_counts.empty()) return spec.row_counts;
  const double outputs = std::accumulate(spec.stored_outputs.begin(), spec.stored_outputs.end(), 0);
  const double weights = outputs * spec.inputs;
  const double most_products = kIsEmulated ? 2e6 : target.is_plain() ? 1e8 : 2e9;
  constexpr double kMostResults = 4.3e6;
  std::vector<int> counts;
  if (!target.cuda && weights * kDistinctRows > most_products) return counts;
  for (const int rows : kRowCounts) {
    if (kIsEmulated && rows > 33) break;
    if (rows * outputs <= kMostResults && (target.cuda || rows * weights <= most_products)) counts.push_back(rows);
  }
  return counts;
}

}  // namespace

double gated_value(Gating gating, double gate, double up) {
  if (gating == Gating::silu) return gate / (1 + std::exp(-gate)) * up;
  if (gating == Gating::gelu_tanh) return activated(Activation::gelu_tanh, gate) * up;
  return activated(Activation::quick_gelu, std::min(gate, 7.0)) * (std::clamp(up, -7.0, 7.0) + 1);
}

void check_linear(const Target& target, Rig& rig, const LinearCase& spec) {
  const std::vector<int> counts = row_counts(target, spec);
  if (counts.empty()) return;
  const std::string name = describe(spec);
  static std::map<std::string, LinearProblem> problems;
  LinearProblem& problem = problems.try_emplace(name, spec).first->second;
  const Table products = target.is_plain() ? problem.defined_products() : problem.plain_products();

  // A CPU may have kernels of its own for a bf16 model, which round the normed input.
  const bool has_bf16_kernels = target.is_vector() && spec.format.group_size == 0 && spec.format.type == DType::bf16;
  for (const DType compute_type : has_bf16_kernels ? std::vector{DType::f16, DType::bf16} : rig.compute_types()) {
    SCOPED_TRACE(concat(name, ", computed in ", name_of(compute_type)));
    const LinearProblem::Loaded loaded = problem.load(rig, compute_type, counts.back());
    const bool is_narrowed = has_bf16_kernels && compute_type == DType::bf16 && problem.has(kNormed);
    const auto [wanted, tolerances] =
        problem.expect(products, target, is_narrowed ? DType::bf16 : loaded.activation_type);
    // On a CPU a row's bits depend on neither its batch nor the threads.
    Table same_bits;
    if (!target.cuda) {
      Rig other = rig_with_other_threads(target);
      same_bits = problem.run(problem.load(other, compute_type, kDistinctRows), kDistinctRows);
    }
    std::string failed_counts;
    for (const int rows : counts) {
      const Table got = problem.run(loaded, rows);
      testing::AssertionResult result = matches(got, wanted, tolerances);
      if (result && !target.cuda) result = equals(got, same_bits) << "\n(differs in another batch)";
      if (result && (rows == 1 || rows == 17 || rows == 129)) {
        result = equals(problem.run(loaded, rows), got) << "\n(differs when run again)";
      }
      if (result) continue;
      if (failed_counts.empty()) ADD_FAILURE() << rows << " rows: " << result.message();
      failed_counts += concat(' ', rows);
    }
    EXPECT_TRUE(failed_counts.empty()) << "failed with rows:" << failed_counts << " (tried up to " << counts.back()
                                       << ")";
  }
}

}  // namespace tailrace::ops
