#include "layers/experts.h"

#include <algorithm>
#include <array>
#include <cstdint>

#include "layers/activations.h"

namespace tailrace {

Experts::Experts(const DecoderSpec& part, const Placement& placement, WeightLoader& loader)
    : placement_(placement),
      activation_type_(placement.device().activation_type(part.compute_type)),
      batch_invariant_(part.numerics.batch_invariant) {
  const auto add = [&](const MatrixSource& source) {
    return source.slices.empty() ? nullptr : loader.add_matrix(source, part.compute_type);
  };
  for (std::size_t index = 0; index < part.layers.size(); ++index) {
    const MlpSpec& mlp = part.layers[index].mlp;
    if (!mlp.experts) continue;
    Layer& layer = layers_[index];
    layer.norm = {loader.add_vector(mlp.norm), part.norm_epsilon};
    layer.router = add(mlp.experts->router);
    layer.set.routing = mlp.experts->routing;
    layer.set.first = mlp.experts->first;
    for (const MatrixSource& source : mlp.experts->gate_ups) layer.set.gate_ups.push_back(add(source));
    for (const MatrixSource& source : mlp.experts->downs) layer.set.downs.push_back(add(source));
    layer.shared_gate_up = add(mlp.experts->shared_gate_up);
    layer.shared_down = add(mlp.experts->shared_down);
  }
}

void Experts::list_matrices(int rows, std::vector<MatrixUse>& uses) const {
  for (const auto& [index, layer] : layers_) {
    uses.push_back({layer.router.get(), rows});
    if (layer.shared_down)
      uses.insert(uses.end(), {{layer.shared_gate_up.get(), rows}, {layer.shared_down.get(), rows}});
    // The first stands for all.
    if (layer.set.held() > 0) {
      uses.insert(uses.end(), {{layer.set.gate_ups.front().get(), rows}, {layer.set.downs.front().get(), rows}});
    }
  }
}

std::vector<Rows*> Experts::Activations::all() {
  std::vector<Rows*> rows = {&scores, &shared_gated, &shared_term};
  for (Rows* each : scratch.all()) rows.push_back(each);
  return rows;
}

Experts::Activations Experts::unplaced_activations(int rows) const {
  const Layer& layer = layers_.begin()->second;
  const int width = layer.router->inputs();
  const int shared_rows = layer.shared_down ? rows : 0;
  return {.scratch = ExpertScratch::unplaced(layer.set, rows, width, activation_type_),
          .scores = {nullptr, DType::f32, rows, layer.router->outputs()},
          .shared_gated = {nullptr, activation_type_, shared_rows, layer.shared_down ? layer.shared_down->inputs() : 0},
          .shared_term = {nullptr, DType::f32, shared_rows, width}};
}

std::size_t Experts::activation_bytes(int rows) const {
  return layers_.empty() ? 0 : bytes_together(unplaced_activations(rows).all());
}

void Experts::allocate(int rows) {
  if (layers_.empty()) return;
  Device& device = placement_.device();
  ops_ = device.create_expert_ops();
  activations_ = unplaced_activations(rows);
  memory_ = allocate_together(device, activations_.all());
  static constexpr std::array<std::int32_t, kMaxExperts> kZeros{};
  const Rows& counts = activations_.scratch.counts;
  if (counts.bytes() > 0) device.upload(counts.data, kZeros.data(), counts.bytes());
}

void Experts::write_term(std::size_t layer_index, const Rows& residual) const {
  Device& device = placement_.device();
  const Layer& layer = layers_.at(layer_index);
  MixOptions options{.norm = &layer.norm,
                     .scores = first_rows(activations_.scores, residual.count),
                     .accumulate = placement_.rank() == 0,
                     .batch_invariant = batch_invariant_};
  if (layer.shared_down) {
    const Rows gated = first_rows(activations_.shared_gated, residual.count);
    options.shared = first_rows(activations_.shared_term, residual.count);
    device.linear(residual, *layer.shared_gate_up, gated, {.norm = &layer.norm, .may_round_input = true});
    device.linear(gated, *layer.shared_down, options.shared, {.may_round_input = true});
  }
  device.linear(residual, *layer.router, options.scores, {.norm = &layer.norm});
  ops_->mix(residual, layer.set, options, activations_.scratch);
}

}  // namespace tailrace
