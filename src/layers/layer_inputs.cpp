#include "layers/layer_inputs.h"

#include <cmath>
#include <numbers>

#include "device/communicator.h"
#include "device/drafting.h"
#include "device/residual.h"
#include "layers/linear.h"

namespace tailrace {
namespace {

class LayerInputGate final : public Sublayer {
 public:
  LayerInputGate(const LayerInputSpec& spec, const SublayerSetup& setup)
      : activation_type_(setup.activation_type),
        layer_(spec.layer),
        gate_(spec.gate, setup),
        projection_(spec.projection, setup) {}

  void declare(Needs& needs) const override {
    Arena scratch;
    carve(scratch, needs.rows);
    needs.hold_sublayer(scratch.bytes());
    gate_.declare_add_to(needs);
    projection_.declare_add_to(needs);
  }

  Rows run(StepContext step, const Rows& residual) const override {
    const auto [input, gates, gated] = carve(step.scratch, residual.count);
    step.device.draft_ops().place_columns(residual, input, 0);
    StepContext overwriting = step;
    overwriting.keeps_residual = false;
    gate_.add_to(overwriting, input, gates);
    step.device.residual_ops().gate_columns(gates, step.extras.layer_inputs, layer_ * gates.width, gated);
    projection_.add_to(step, gated, residual);
    return gated;
  }

 private:
  struct Buffers {
    Rows input;
    Rows gates;
    Rows gated;
  };

  Buffers carve(Arena& scratch, int rows) const {
    return {scratch.take_rows(activation_type_, rows, projection_.outputs()),
            scratch.take_rows(DType::f32, rows, gate_.outputs()),
            scratch.take_rows(activation_type_, rows, gate_.outputs())};
  }

  DType activation_type_;
  int layer_;
  Linear gate_;
  Linear projection_;
};

}  // namespace

std::unique_ptr<Sublayer> LayerInputSpec::create(const Norm& /*norm*/, const SublayerSetup& setup) const {
  return std::make_unique<LayerInputGate>(*this, setup);
}

LayerInputs::LayerInputs(const LayerInputsSpec& spec, DType compute_type, const LayerSetup& setup)
    : activation_type_(setup.device.activation_type(compute_type)),
      tokens_(share_of(spec.table.stacked_outputs(), kShardOutputUnit, setup.shard)),
      pad_token_(spec.pad_token),
      layer_width_(static_cast<int>(spec.norm.weight.elements())),
      table_(setup.weights.add_matrix(take_outputs(spec.table, {tokens_}), compute_type)),
      projection_(setup.shard.rank == 0 ? setup.weights.add_matrix(spec.projection, compute_type) : nullptr),
      norm_(add_norm(spec.norm, setup.weights)) {}

LayerInputs::Buffers LayerInputs::carve(Arena& scratch, int rows) const {
  return {scratch.take<BatchRow>(rows),
          scratch.take_rows(activation_type_, rows, projection_ ? projection_->inputs() : 0),
          scratch.take_rows(DType::f32, rows, projection_ ? width() : 0)};
}

void LayerInputs::declare(Needs& needs) const {
  Arena scratch;
  carve(scratch, needs.rows);
  needs.hold_sublayer(scratch.bytes());
  if (projection_) needs.matrices.push_back({projection_.get(), needs.rows});
}

void LayerInputs::compute(StepContext step, const Rows& embeddings, const Rows& inputs) const {
  Device& device = step.device;
  const Buffers buffers = carve(step.scratch, embeddings.count);
  device.residual_ops().replace_embedding_rows(step.batch, pad_token_, buffers.rows);
  Batch as_text = step.batch;
  as_text.rows = buffers.rows;
  as_text.page_tokens = nullptr;
  device.embed(*table_, tokens_.first, as_text, inputs);
  step.extras.communicator->all_reduce(inputs);
  if (!projection_) return;

  device.draft_ops().place_columns(embeddings, buffers.embeddings, 0);
  device.linear(buffers.embeddings, *projection_, buffers.projected, {});
  const auto by_layer = [&](const Rows& rows) {
    return Rows{rows.data, DType::f32, rows.count * (rows.width / layer_width_), layer_width_};
  };
  device.residual_ops().add_normed(by_layer(buffers.projected),
                                   {.norm = &norm_,
                                    .base = by_layer(inputs),
                                    .base_factor = std::sqrt(static_cast<float>(layer_width_)),
                                    .factor = 1 / std::numbers::sqrt2_v<float>},
                                   by_layer(inputs));
}

}  // namespace tailrace
