#include "layers/vision/projector.h"

#include <algorithm>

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

Projector::Projector(const VisionSpec& spec, const ProjectorSpec& projector, int tokens, const LayerSetup& setup)
    : activation_type_(setup.device.activation_type(spec.compute_type)),
      tokens_(tokens),
      patch_width_(spec.tower.shape.hidden_size),
      feature_width_(patch_width_ * spec.projector.merge * spec.projector.merge),
      tile_rows_(spec.layout().tile_rows()),
      patch_order_(patch_order(spec, tokens)),
      keeps_order_(std::ssize(patch_order_) == tokens && std::ranges::is_sorted(patch_order_)),
      norm_(add_norm(projector.norm, setup.weights)),
      norm_width_(projector.norm ? static_cast<int>(projector.norm->weight.elements()) : 0),
      output_(setup.weights.add_matrix(projector.output, spec.compute_type)) {
  if (const std::optional<PoolingSpec>& pooling = projector.pooling) {
    pooling_ = {pooling->factor, add_if_stored(pooling->shift, setup.weights),
                add_if_stored(pooling->scale, setup.weights)};
    pooled_norm_ = add_norm(pooling->norm, setup.weights);
  }
  if (!projector.merging.slices.empty()) merging_ = setup.weights.add_matrix(projector.merging, spec.compute_type);
  if (!projector.hidden.slices.empty()) hidden_ = setup.weights.add_matrix(projector.hidden, spec.compute_type);
  for (const StoredTensor& separator : projector.separators) separators_.push_back(setup.weights.add_vector(separator));
}

int Projector::most_features(int tiles) const { return std::max(tiles * tile_rows_, kSeparatorRows); }

void Projector::declare(Needs& needs, int tiles) const {
  for (const Matrix* matrix : {merging_.get(), hidden_.get(), output_.get()}) {
    if (matrix != nullptr) needs.matrices.push_back({matrix, most_features(tiles)});
  }
}

Projector::Buffers Projector::carve(Arena& arena, int tiles) const {
  const int rows = most_features(tiles);
  const bool pools = pooled_norm_.weight != nullptr;
  const bool gathers = (norm_.weight || pools) && !keeps_order_;
  return {.tiles = tiles,
          .indices = arena.take_rows(DType::i32, 1, kSeparatorRows + tiles * static_cast<int>(patch_order_.size())),
          .unnormed = arena.take_rows(DType::f32, gathers ? rows : kSeparatorRows, feature_width_),
          .pooled = arena.take_rows(DType::f32, pools ? rows : 0, patch_width_),
          .features = arena.take_rows(activation_type_, rows, pools ? patch_width_ : feature_width_),
          .merged = arena.take_rows(activation_type_, rows, merging_ ? merging_->outputs() : 0),
          .hidden = arena.take_rows(activation_type_, rows, hidden_ ? hidden_->outputs() : 0)};
}

void Projector::attach(Device& device, const Buffers& buffers) {
  device_ = &device;
  buffers_ = buffers;
  indices_ = {kLineSeparatorRow, kViewSeparatorRow};
  for (int tile = 0; tile < buffers.tiles; ++tile) {
    for (const std::int32_t row : patch_order_) indices_.push_back(tile * tokens_ + row);
  }
  device.upload(buffers.indices.data, indices_.data(), buffers.indices.bytes());
}

Rows Projector::merge_patches(const Rows& tower_rows) const {
  const Rows features = first_rows(buffers_.features, tower_rows.count / tokens_ * tile_rows_);
  const auto reshaped = [&](const Rows& buffer, int width) {
    return view(buffer, features.count * (feature_width_ / width), width);
  };
  const auto* order = static_cast<const std::int32_t*>(buffers_.indices.data) + kSeparatorRows;
  if (!norm_.weight) {
    device_->gather_rows(tower_rows, order, reshaped(features, patch_width_));
    return features;
  }
  if (!keeps_order_) device_->gather_rows(tower_rows, order, reshaped(buffers_.unnormed, patch_width_));
  device_->normalize(reshaped(keeps_order_ ? tower_rows : buffers_.unnormed, norm_width_), norm_,
                     reshaped(features, norm_width_));
  return features;
}

Rows Projector::pool_patches(const Rows& tower_rows) const {
  const int count = tower_rows.count / tokens_ * tile_rows_;
  const Rows patches =
      keeps_order_ ? tower_rows : view(buffers_.unnormed, count * (feature_width_ / patch_width_), patch_width_);
  if (!keeps_order_) {
    device_->gather_rows(tower_rows, static_cast<const std::int32_t*>(buffers_.indices.data) + kSeparatorRows, patches);
  }
  if (norm_.weight) device_->normalize(patches, norm_, patches);
  const Rows pooled = first_rows(buffers_.pooled, count);
  const Rows features = first_rows(buffers_.features, count);
  device_->grid_ops().pool(patches, pooling_, pooled);
  device_->normalize(pooled, pooled_norm_, features);
  return features;
}

Rows Projector::activate(Rows features) const {
  if (merging_) {
    const Rows merged = first_rows(buffers_.merged, features.count);
    device_->linear(features, *merging_, merged, {});
    features = merged;
  }
  if (!hidden_) return features;
  const Rows hidden = first_rows(buffers_.hidden, features.count);
  device_->linear(features, *hidden_, hidden, {.activation = Activation::gelu});
  return hidden;
}

void Projector::project(const Rows& tower_rows, std::span<const Rows> outputs) const {
  int next_row = 0;
  Rows ready;
  for (Rows output : outputs) {
    while (output.count > 0) {
      if (ready.count == 0) {
        const Rows run = tower_rows.slice(next_row, std::min(buffers_.tiles * tokens_, tower_rows.count - next_row));
        ready = activate(pooled_norm_.weight ? pool_patches(run) : merge_patches(run));
        next_row += run.count;
      }
      const int count = std::min(ready.count, output.count);
      device_->linear(ready.slice(0, count), *output_, output.slice(0, count), {});
      for (Rows* rest : {&ready, &output}) *rest = rest->slice(count, rest->count - count);
    }
  }
}

void Projector::project_separators(const Rows& output) const {
  const Rows stored = first_rows(buffers_.unnormed, kSeparatorRows);
  const Rows features = first_rows(buffers_.features, kSeparatorRows);
  for (int row = 0; row < kSeparatorRows; ++row) device_->fill_rows(*separators_[row], stored.slice(row, 1));
  device_->gather_rows(stored, static_cast<const std::int32_t*>(buffers_.indices.data), features);
  device_->linear(activate(features), *output_, output, {});
}

}  // namespace tailrace
