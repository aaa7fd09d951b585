#include "quantize/quantizer.h"

#include "checkpoint/tensor_set.h"
#include "quantize/linears.h"
#include "quantize/streams.h"

namespace tailrace {
namespace {

/// A sublayer of two GEMMs: the first reads the norm, and the second adds to the residual.
struct GemmPair {
  explicit GemmPair(const SublayerSpec& sublayer)
      : norm(sublayer.input_norm), first(*sublayer.matrices().front()), second(*sublayer.matrices().back()) {
    const std::vector<int> outputs = feeding_outputs(sublayer).value();
    for (const int output : outputs) feeds.push_back(first.column_of(output));
  }

  NormSpec norm;
  Linears first;
  Linears second;
  /// For each input of the second, the first's column to which it is proportional.
  std::vector<int> feeds;
};

/// What rounding the largest matrix takes, or else running two copies of a sublayer beside their statistics.
std::size_t layer_bytes(const LayerSpec& layer) {
  std::size_t most = 0;
  for (const SublayerSpec& sublayer : layer) {
    sublayer.visit_matrices([&](const MatrixSource& matrix) {
      most = std::max(most, rounding_bytes(matrix.inputs(), matrix.stacked_outputs()));
    });
  }
  return most;
}

}  // namespace

std::optional<std::vector<int>> feeding_outputs(const SublayerSpec& sublayer) {
  return std::visit(
      [](const auto& kind) -> std::optional<std::vector<int>> {
        if constexpr (requires { kind.feeding_outputs(); }) return kind.feeding_outputs();
        return {};
      },
      sublayer.body);
}

void check_room_for_tokens(const DecoderSpec& decoder, Device& device, std::int64_t tokens) {
  // The residuals of the original model and of the quantised one.
  const std::size_t token_bytes = 2 * sizeof(float) * decoder.shape.hidden_size * tokens;
  check_room(device, layer_bytes(decoder.layers.front()), token_bytes, tokens);
}

class Quantizer::Work {
 public:
  Work(const Model& model, const NamedTensors& tensors, const Recipe& recipe,
       std::span<const CalibrationSample> samples, const Placement& placement, std::function<void()> poll)
      : decoder_(model.decoder),
        source_(tensors),
        recipe_(recipe),
        group_{recipe.group_size, recipe.symmetric || recipe.packing == Packing::gptq},
        bench_(*placement.device, std::move(poll)),
        streams_(bench_, placement, model, samples, layer_bytes(decoder_.layers.front())) {}

  NamedTensors quantize_layer() {
    const LayerSpec& layer = decoder_.layers.at(next_layer_++);
    LayerTensors tensors(source_, recipe_.packing == Packing::none);
    for (const SublayerSpec& sublayer : layer) {
      const GemmPair pair(sublayer);
      quantize_first(pair, tensors);
      quantize_second(pair, streams_.before_second(sublayer, tensors.current(sublayer, decoder_.lora)), tensors);
      streams_.pass_quantized(tensors.current(sublayer, decoder_.lora));
    }
    return tensors.changed();
  }

  void replay_layer(const NamedTensors& stored) {
    const LayerSpec& layer = decoder_.layers.at(next_layer_++);
    const LayerTensors tensors(source_, false, stored);
    for (const SublayerSpec& sublayer : layer) {
      streams_.pass_original(sublayer);
      streams_.pass_quantized(tensors.current(sublayer, decoder_.lora));
    }
  }

 private:
  void quantize_first(const GemmPair& pair, LayerTensors& tensors) {
    const OwnedPanel weights = pair.first.load(bench_);
    Statistics statistics = streams_.before_first(pair.norm, weights);
    std::vector<float> factors = search(pair.first, weights, statistics, {});
    tensors.divide_norm(pair.norm.weight, factors);
    round(pair.first, weights, std::move(statistics), factors, tensors);
  }

  // The first GEMM's matrix is rounded by now, but dividing one of its outputs only divides that output's scales.
  void quantize_second(const GemmPair& pair, Statistics statistics, LayerTensors& tensors) {
    const OwnedPanel weights = pair.second.load(bench_);
    const std::vector<float> factors = search(pair.second, weights, statistics, pair.feeds);
    std::vector<float> divisors(pair.first.columns(), 1);
    for (std::size_t input = 0; input < pair.feeds.size(); ++input) divisors[pair.feeds[input]] = factors[input];
    pair.first.divide_columns(divisors, tensors);
    round(pair.second, weights, std::move(statistics), factors, tensors);
  }

  std::vector<float> search(const Linears& linears, const Panel& weights, const Statistics& statistics,
                            std::span<const int> ties) {
    if (!is_finite(bench_, statistics.moments.diagonal()) || !is_finite(bench_, statistics.pull)) {
      throw tensor_error(linears.first_weight(),
                         concat("meets NaN or infinity on the calibration text. ",
                                decoder_.compute_type == DType::f16 ? "Try --dtype bfloat16, or download" : "Download",
                                " the model again"));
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
