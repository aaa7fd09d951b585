#include "quantize/quantizer.h"

#include "checkpoint/tensor_set.h"
#include "quantize/linears.h"
#include "quantize/priors.h"
#include "quantize/room.h"
#include "quantize/streams.h"
#include "quantize/unfusing.h"

namespace tailrace {
namespace {

/// A sublayer of two rounded GEMMs: the first reads the norm, and the second adds to the residual.
struct GemmPair {
  explicit GemmPair(const SublayerSpec& sublayer)
      : first(*sublayer.matrices().front()), second(*sublayer.matrices().back()) {
    std::visit([this](const auto& kind) { find_feeds(kind); }, sublayer.body);
  }

  template <typename Spec>
  void find_feeds(const Spec& kind) {
    if constexpr (std::is_same_v<Spec, DeltaNetSpec>) {
      inner_norm = kind.norm;
      for (int input = 0; input < second.inputs(); ++input) feeds.push_back(input % kind.heads.value_dim);
    } else if constexpr (requires { kind.feeding_outputs(); }) {
      for (const int output : kind.feeding_outputs()) feeds.push_back(first.column_of(output));
    }
  }

  Linears first;
  Linears second;
  /// A delta net's result is proportional to no output of its first GEMM, but to this norm, which its heads share.
  std::optional<NormSpec> inner_norm;
  /// For each input of the second, the weight of that norm or else the first's column to which it is proportional.
  std::vector<int> feeds;
};

/// The first GEMMs of a few experts, evenly spread, which stand for all in the search for their norm's factors.
MatrixSource some_gate_ups(const ExpertsSpec& spec) {
  constexpr int kEnoughOutputs = 4096;
  const int count = std::clamp(kEnoughOutputs / spec.gate_ups.front().stacked_outputs(), 1, spec.routing.experts);
  MatrixSource some;
  for (int index = 0; index < count; ++index) {
    std::ranges::copy(spec.gate_ups[index * spec.routing.experts / count].slices, std::back_inserter(some.slices));
  }
  return some;
}

}  // namespace

class Quantizer::Work {
 public:
  Work(const Model& model, const NamedTensors& tensors, const Recipe& recipe,
       std::span<const CalibrationSample> samples, const Placement& placement, std::function<void()> poll)
      : decoder_(model.decoder),
        source_(tensors),
        recipe_(recipe),
        group_{recipe.group_size, recipe.symmetric || recipe.packing == Packing::gptq},
        bench_(*placement.device, std::move(poll)),
        streams_(bench_, placement, model, samples) {}

  NamedTensors quantize_layer() {
    LayerTensors tensors(source_, recipe_.packing == Packing::none);
    for (const SublayerSpec& stored : decoder_.layers.at(next_layer_)) {
      const SublayerSpec sublayer = in_row_order(stored);
      if (std::holds_alternative<ExpertsSpec>(sublayer.body)) {
        quantize_mixture(sublayer, tensors);
        streams_.pass_original(sublayer);
      } else {
        const GemmPair pair(sublayer);
        quantize_first(sublayer, pair.first, tensors);
        quantize_second(pair, streams_.before_second(sublayer, tensors.current(sublayer, decoder_.lora)), tensors);
      }
      streams_.pass_quantized(tensors.current(sublayer, decoder_.lora));
    }
    streams_.add_deepstack(next_layer_++);
    return tensors.changed();
  }

  void replay_layer(const NamedTensors& stored) {
    const LayerTensors tensors(source_, false, stored);
    for (const SublayerSpec& sublayer : decoder_.layers.at(next_layer_)) {
      streams_.pass_original(in_row_order(sublayer));
      streams_.pass_quantized(tensors.current(sublayer, decoder_.lora));
    }
    streams_.add_deepstack(next_layer_++);
  }

 private:
  void quantize_first(const SublayerSpec& sublayer, const Linears& first, LayerTensors& tensors) {
    const OwnedPanel weights = first.load(bench_);
    Statistics statistics = streams_.before_first(streams_.load_norm(sublayer.input_norm), weights);
    const std::vector<float> factors = scale_norm(sublayer, search(first, weights, statistics, {}), tensors);
    round(first, weights, std::move(statistics), factors, tensors);
  }

  // The first GEMM's matrix is rounded by now, but dividing one of its outputs only divides that output's scales.
  void quantize_second(const GemmPair& pair, Statistics statistics, LayerTensors& tensors) {
    const OwnedPanel weights = pair.second.load(bench_);
    std::vector<float> factors = search(pair.second, weights, statistics, pair.feeds);
    std::vector<float> divisors(pair.inner_norm ? pair.inner_norm->weight.elements() : pair.first.columns(), 1);
    for (std::size_t input = 0; input < factors.size(); ++input) divisors[pair.feeds[input]] = factors[input];
    if (pair.inner_norm) {
      tensors.divide_norm(*pair.inner_norm, divisors);
      for (std::size_t input = 0; input < factors.size(); ++input) factors[input] = divisors[pair.feeds[input]];
    } else {
      pair.first.divide_columns(divisors, tensors);
    }
    round(pair.second, weights, std::move(statistics), factors, tensors);
  }

  // The experts read one norm, so their first GEMMs share its factors. All else is each expert's own.
  void quantize_mixture(const SublayerSpec& mixture, LayerTensors& tensors) {
    const auto& spec = std::get<ExpertsSpec>(mixture.body);
    const Norm norm = streams_.load_norm(mixture.input_norm);
    auto [all, searched] = survey(Linears(some_gate_ups(spec)), norm);
    const std::vector<float> factors = scale_norm(mixture, std::move(searched), tensors);
    const std::optional<std::vector<RoutedRows>> routed = streams_.route(spec, norm);
    if (!routed) throw overflow_in(Linears(spec.router));

    const std::vector<SublayerSpec> experts = experts_of(mixture);
    for (std::size_t index = 0; index < experts.size(); ++index) {
      const Linears first(*experts[index].matrices().front());
      const OwnedPanel weights = first.load(bench_);
      Statistics statistics = streams_.before_first(norm, weights, &(*routed)[index]);
      add_layer_prior(bench_, statistics, (*routed)[index], all, streams_.rows());
      round(first, weights, std::move(statistics), factors, tensors);
    }
    for (std::size_t index = 0; index < experts.size();) {
      const std::span few = std::span(experts).subspan(index, std::min(kExpertsAtOnce, experts.size() - index));
      for (const Streams::Copies& expert : streams_.load_copies(few, tensors)) {
        const RoutedRows& own = (*routed)[index++];
        Statistics statistics = streams_.before_second(expert, own);
        add_flat_prior(bench_, statistics, own.effective_count());
        quantize_second(GemmPair(expert.spec), std::move(statistics), tensors);
      }
    }
  }

  /// The moments of all the rows that leave `norm`, and the factors that suit `linears` on them.
  std::pair<Statistics, std::vector<float>> survey(const Linears& linears, const Norm& norm) {
    const OwnedPanel weights = linears.load(bench_);
    Statistics statistics = streams_.before_first(norm, weights);
    add_flat_prior(bench_, statistics, streams_.rows());
    std::vector<float> factors = search(linears, weights, statistics, {});
    statistics.pull = {};
    return {std::move(statistics), std::move(factors)};
  }

  /// Divides the sublayer's norm, and makes up for it in what stays in 16 bits. Returns the factors that it really
  /// used.
  std::vector<float> scale_norm(const SublayerSpec& sublayer, std::vector<float> factors, LayerTensors& tensors) {
    tensors.divide_norm(sublayer.input_norm, factors);
    if (const MatrixSource* kept = kept_matrix(sublayer)) {
      const Linears linears(*kept);
      linears.load(bench_);  // It names a weight that is not finite.
      linears.multiply_inputs(factors, tensors);
    }
    return factors;
  }

  CheckpointError overflow_in(const Linears& linears) const {
    return tensor_error(linears.first_weight(),
                        concat("meets NaN or infinity on the calibration text. ",
                               decoder_.compute_type == DType::f16 ? "Try --dtype bfloat16, or download" : "Download",
                               " the model again"));
  }

  std::vector<float> search(const Linears& linears, const Panel& weights, const Statistics& statistics,
                            std::span<const int> ties) {
    if (!is_finite(bench_, statistics.moments.diagonal()) || !is_finite(bench_, statistics.pull)) {
      throw overflow_in(linears);
    }
    return search_factors(bench_, weights, statistics, group_, ties);
  }

  void round(const Linears& linears, const Panel& weights, Statistics statistics, const std::vector<float>& factors,
             LayerTensors& tensors) {
    if (recipe_.packing != Packing::none) {
      const Grids grids = round_weights(bench_, weights, std::move(statistics), group_, factors);
      linears.store(bench_, weights, grids, recipe_, tensors);
    }
    linears.multiply_inputs(factors, tensors);
  }

  const DecoderSpec& decoder_;
  const NamedTensors& source_;
  Recipe recipe_;
  GroupShape group_;
  Workbench bench_;
  Streams streams_;
  std::size_t next_layer_ = 0;
};

Quantizer::Quantizer(const Model& model, const NamedTensors& tensors, const Recipe& recipe,
                     std::span<const CalibrationSample> samples, Device& device, Communicator& communicator,
                     std::function<void()> poll)
    : work_(std::make_unique<Work>(model, tensors, recipe, samples, Placement{&device, &communicator},
                                   std::move(poll))) {}

Quantizer::~Quantizer() = default;

NamedTensors Quantizer::quantize_layer() { return work_->quantize_layer(); }

void Quantizer::replay_layer(const NamedTensors& stored) { work_->replay_layer(stored); }

}  // namespace tailrace
