#include "quantize/quantizer.h"

#include "checkpoint/tensor_set.h"
#include "quantize/linears.h"
#include "quantize/streams.h"

namespace tailrace {
namespace {

constexpr std::array kHalves = {Half::attention, Half::mlp};

struct HalfSpec {
  HalfSpec(Half half, const LayerSpec& layer)
      : norm(half == Half::mlp ? layer.mlp.norm : layer.attention.norm),
        first(half == Half::mlp ? layer.mlp.gate_up : layer.attention.qkv),
        second(half == Half::mlp ? layer.mlp.down : layer.attention.output) {}

  StoredTensor norm;
  Linears first;
  Linears second;
};

/// For each input of the second product, the first's column to which it is proportional: a value, or an up projection.
std::vector<int> feeding_columns(Half half, const HalfSpec& spec, const DecoderShape& shape) {
  std::vector<int> columns(spec.second.inputs());
  for (int input = 0; input < std::ssize(columns); ++input) {
    const int kv_head = input / shape.head_size / (shape.query_heads / shape.kv_heads);
    const int value = (shape.query_heads + shape.kv_heads + kv_head) * shape.head_size + input % shape.head_size;
    columns[input] = spec.first.column_of(half == Half::mlp ? shape.mlp_width + input : value);
  }
  return columns;
}

/// What rounding the largest matrix takes, or else running two copies of a half beside their statistics.
std::size_t layer_bytes(const LayerSpec& layer) {
  std::size_t most = 0;
  for (const Half half : kHalves) {
    const HalfSpec spec(half, layer);
    for (const Linears* linears : {&spec.first, &spec.second}) {
      most = std::max(most, rounding_bytes(linears->inputs(), linears->columns()));
    }
  }
  return most;
}

}  // namespace

void check_room_for_tokens(const DecoderSpec& decoder, Device& device, std::int64_t tokens) {
  // The residuals of the original model and of the quantised one.
  const std::size_t token_bytes = 2 * sizeof(float) * decoder.shape.width * tokens;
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
        bench_(placement.device(), std::move(poll)),
        streams_(bench_, placement, model, samples, layer_bytes(decoder_.layers.front())) {}

  NamedTensors quantize_layer() {
    const LayerSpec& layer = decoder_.layers.at(next_layer_++);
    LayerTensors tensors(source_, recipe_.packing == Packing::none);
    for (const Half half : kHalves) {
      const HalfSpec spec(half, layer);
      quantize_first(spec, tensors);
      Statistics statistics = streams_.before_second(half, layer, tensors.spec_of(layer));
      quantize_second(spec, feeding_columns(half, spec, decoder_.shape), std::move(statistics), tensors);
      streams_.pass_quantized(half, tensors.spec_of(layer));
    }
    return tensors.changed();
  }

  void replay_layer(const NamedTensors& stored) {
    const LayerSpec& layer = decoder_.layers.at(next_layer_++);
    const LayerSpec quantized = LayerTensors(source_, false, stored).spec_of(layer);
    for (const Half half : kHalves) {
      streams_.pass_original(half, layer);
      streams_.pass_quantized(half, quantized);
    }
  }

 private:
  void quantize_first(const HalfSpec& spec, LayerTensors& tensors) {
    const OwnedPanel weights = spec.first.load(bench_);
    Statistics statistics = streams_.before_first(spec.norm, weights);
    std::vector<float> factors = search(spec.first, weights, statistics, {});
    tensors.divide_norm(spec.norm, factors);
    round(spec.first, weights, std::move(statistics), factors, tensors);
  }

  // The first product is rounded by now, but dividing one of its outputs only divides that output's scales.
  void quantize_second(const HalfSpec& spec, const std::vector<int>& feeds, Statistics statistics,
                       LayerTensors& tensors) {
    const OwnedPanel weights = spec.second.load(bench_);
    const std::vector<float> factors = search(spec.second, weights, statistics, feeds);
    std::vector<float> divisors(spec.first.columns(), 1);
    for (std::size_t input = 0; input < feeds.size(); ++input) divisors[feeds[input]] = factors[input];
    spec.first.divide_columns(divisors, tensors);
    round(spec.second, weights, std::move(statistics), factors, tensors);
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
    : work_(std::make_unique<Work>(model, tensors, recipe, samples, Placement(device, communicator), std::move(poll))) {
}

Quantizer::~Quantizer() = default;

NamedTensors Quantizer::quantize_layer() { return work_->quantize_layer(); }

void Quantizer::replay_layer(const NamedTensors& stored) { work_->replay_layer(stored); }

}  // namespace tailrace
