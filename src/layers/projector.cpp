#include "layers/projector.h"

#include <algorithm>

#include "layers/activations.h"
#include "layers/vision_tower.h"

namespace tailrace {
namespace {

std::vector<std::int32_t> patch_order(const VisionSpec& spec, int tokens) {
  const int grid = spec.tower.shape.grid_side();
  const int merge = spec.projector.merge;
  const int side = grid / merge;
  std::vector<std::int32_t> order;
  for (int feature = 0; feature < side * side; ++feature) {
    const int top = (spec.projector.transposed ? feature % side : feature / side) * merge;
    const int left = (spec.projector.transposed ? feature / side : feature % side) * merge;
    for (int patch = 0; patch < merge * merge; ++patch) {
      order.push_back(tokens - grid * grid + (top + patch / merge) * grid + left + patch % merge);
    }
  }
  return order;
}

}  // namespace

Projector::Projector(const VisionSpec& spec, int tokens, const Placement& placement, WeightLoader& loader)
    : placement_(placement),
      activation_type_(placement.device().activation_type(spec.compute_type)),
      tokens_(tokens),
      patch_width_(spec.tower.shape.width),
      feature_width_(patch_width_ * spec.projector.merge * spec.projector.merge),
      tile_rows_(spec.layout().tile_rows()),
      patch_order_(patch_order(spec, tokens)),
      output_(loader.add_matrix(spec.projector.output, spec.compute_type)) {
  const ProjectorSpec& projector = spec.projector;
  if (projector.norm) {
    norm_ = add_norm(*projector.norm, loader);
    norm_width_ = static_cast<int>(projector.norm->weight.elements());
  }
  if (!projector.hidden.slices.empty()) hidden_ = loader.add_matrix(projector.hidden, spec.compute_type);
  for (const StoredTensor& separator : projector.separators) separators_.push_back(loader.add_vector(separator));
}

int Projector::most_features(int tiles) const { return std::max(tiles * tile_rows_, kSeparatorRows); }

void Projector::list_matrices(int tiles, std::vector<MatrixUse>& uses) const {
  if (hidden_) uses.push_back({hidden_.get(), most_features(tiles)});
  uses.push_back({output_.get(), most_features(1)});
}

Projector::Activations Projector::unplaced_activations(int tiles) const {
  const int rows = most_features(tiles);
  return {.indices = {nullptr, DType::i32, 1, kSeparatorRows + tiles * static_cast<int>(patch_order_.size())},
          .unnormed = {nullptr, DType::f32, norm_.weight ? rows : kSeparatorRows, feature_width_},
          .features = {nullptr, activation_type_, rows, feature_width_},
          .hidden = {nullptr, activation_type_, rows, hidden_ ? hidden_->outputs() : 0}};
}

std::size_t Projector::activation_bytes(int tiles) const { return bytes_together(unplaced_activations(tiles).all()); }

void Projector::allocate(int tiles) {
  activations_ = unplaced_activations(tiles);
  memory_ = allocate_together(placement_.device(), activations_.all());
  indices_ = {kLineSeparatorRow, kViewSeparatorRow};
  for (int tile = 0; tile < tiles; ++tile) {
    for (const std::int32_t row : patch_order_) indices_.push_back(tile * tokens_ + row);
  }
  placement_.device().upload(activations_.indices.data, indices_.data(), activations_.indices.bytes());
}

void Projector::project(const Rows& tower_rows, std::span<const Rows> outputs) {
  Device& device = placement_.device();
  const Rows features = first_rows(activations_.features, static_cast<int>(outputs.size()) * tile_rows_);
  const auto cut_to = [&](const Rows& buffer, int width) {
    return view(buffer, features.count * (feature_width_ / width), width);
  };
  const auto* order = static_cast<const std::int32_t*>(activations_.indices.data) + kSeparatorRows;
  if (norm_.weight) {
    device.gather_rows(tower_rows, order, cut_to(activations_.unnormed, patch_width_));
    device.normalize(cut_to(activations_.unnormed, norm_width_), norm_, cut_to(features, norm_width_));
  } else {
    device.gather_rows(tower_rows, order, cut_to(features, patch_width_));
  }
  finish(features, outputs);
}

void Projector::project_separators(const Rows& output) {
  Device& device = placement_.device();
  const Rows stored = first_rows(activations_.unnormed, kSeparatorRows);
  const Rows features = first_rows(activations_.features, kSeparatorRows);
  for (int row = 0; row < kSeparatorRows; ++row) device.fill_rows(*separators_[row], stored.slice(row, 1));
  device.gather_rows(stored, static_cast<const std::int32_t*>(activations_.indices.data), features);
  finish(features, {&output, 1});
}

void Projector::finish(const Rows& features, std::span<const Rows> outputs) {
  Device& device = placement_.device();
  Rows input = features;
  if (hidden_) {
    input = first_rows(activations_.hidden, features.count);
    device.linear(features, *hidden_, input, {.activation = Activation::gelu});
  }
  int first = 0;
  for (const Rows& output : outputs) {
    device.linear(input.slice(first, output.count), *output_, output, {});
    first += output.count;
  }
}

}  // namespace tailrace
