#include "layers/vision/block.h"

#include <algorithm>
#include <cmath>

#include "base/memory_source.h"
#include "device/residual.h"

namespace tailrace {
namespace {

/// Repeats the first outputs of each slice, up to a multiple of `multiple`. The next matrix gives those no weight.
MatrixSource widened(const MatrixSource& source, int multiple) {
  MatrixSource wide = source;
  wide.slices.clear();
  for (const MatrixSlice& slice : source.slices) {
    const int outputs = round_up(slice.outputs, multiple);
    for (int done = 0; done < outputs; done += slice.outputs) {
      wide.slices.push_back({slice.stored, slice.first_output, std::min(slice.outputs, outputs - done)});
    }
  }
  return wide;
}

MatrixSource with_padding(MatrixSource source) {
  source.padded = true;
  return source;
}

/// Attention divides the scores by the root of the padded size, so the queries grow by as much.
std::shared_ptr<const Vector> add_query_growth(const TowerSpec& tower, WeightList& weights) {
  if (tower.grid || tower.head_padding == 0) return nullptr;
  const int padded = tower.head_dim() + tower.head_padding;
  const std::size_t width = std::size_t{1} * tower.shape.heads * padded;
  std::vector<float> factors(3 * width, 1);
  std::fill_n(factors.begin(), width, std::sqrt(static_cast<float>(padded) / static_cast<float>(tower.head_dim())));
  return weights.add_vector(float_tensor(factors));
}

void clamp_in_place(Device& device, const Rows& rows, const Bounds& bounds) {
  if (bounds.least) device.grid_ops().clamp(rows, bounds, rows, 0);
}

}  // namespace

VisionBlock::VisionBlock(const VisionSpec& vision, const VisionBlockSpec& spec, const LayerSetup& setup)
    : windowed_(spec.windowed),
      shape_(vision.tower.shape),
      activation_type_(setup.device.activation_type(vision.compute_type)),
      activation_(vision.tower.activation),
      attention_norm_(add_norm(spec.attention_norm, setup.weights)),
      qkv_scale_(add_query_growth(vision.tower, setup.weights)),
      query_norm_(add_norm(spec.query_norm, setup.weights)),
      key_norm_(add_norm(spec.key_norm, setup.weights)),
      norms_each_head_(spec.norms_each_head),
      attention_scale_(add_if_stored(spec.attention_scale, setup.weights)),
      attention_output_norm_(add_norm(spec.attention_output_norm, setup.weights)),
      mlp_norm_(add_norm(spec.mlp_norm, setup.weights)),
      mlp_scale_(add_if_stored(spec.mlp_scale, setup.weights)),
      mlp_output_norm_(add_norm(spec.mlp_output_norm, setup.weights)) {
  WeightList& weights = setup.weights;
  const auto add_bounds = [&](const BoundsSpec& bounds) {
    return spec.clips ? Bounds{weights.add_vector(bounds.least), weights.add_vector(bounds.most)} : Bounds{};
  };
  const auto add = [&](const MatrixSource& source, const ClipSpec& clip) {
    return Projection{weights.add_matrix(source, vision.compute_type), add_bounds(clip.input), add_bounds(clip.output)};
  };
  const BlockClips clips = spec.clips.value_or(BlockClips{});
  if (spec.clips) {
    for (const ClipSpec& clip : clips.qkv) qkv_.push_back(add({.slices = {spec.qkv.slices.at(qkv_.size())}}, clip));
  } else {
    qkv_.push_back(add(spec.qkv, {}));
  }
  attention_output_ = add(spec.attention_output, clips.attention_output);
  const int multiple = setup.device.traits().input_multiple;
  if (!spec.gate.slices.empty()) gate_ = add(widened(spec.gate, multiple), clips.gate);
  up_ = add(widened(spec.up, multiple), clips.up);
  down_ = add(with_padding(spec.down), clips.down);
}

void VisionBlock::declare(Needs& needs, int rows) const {
  for (const Projection& part : qkv_) needs.matrices.push_back({part.matrix.get(), rows});
  for (const Projection* projection : {&attention_output_, &gate_, &up_, &down_}) {
    if (projection->matrix) needs.matrices.push_back({projection->matrix.get(), rows});
  }
}

VisionBlock::Buffers VisionBlock::carve(Arena& scratch, int rows) const {
  const int inner_width = up_.matrix->outputs();
  const bool is_clipped = qkv_.size() > 1;
  return {scratch.take_rows(activation_type_, rows, inner_width),
          scratch.take_rows(activation_type_, gate_.matrix ? rows : 0,
                            std::max(inner_width, is_clipped ? qkv_.front().matrix->outputs() : 0)),
          scratch.take_rows(activation_type_, is_clipped ? rows : 0, shape_.hidden_size),
          scratch.take_rows(DType::f32, mlp_output_norm_.weight ? rows : 0, shape_.hidden_size)};
}

std::size_t VisionBlock::scratch_bytes(int rows) const {
  Arena scratch;
  carve(scratch, rows);
  return scratch.bytes();
}

void VisionBlock::project(Device& device, const Rows& residual, const Norm& norm, const Projection& projection,
                          const Buffers& buffers, const Rows& output) {
  if (!projection.input.least) {
    device.linear(residual, *projection.matrix, output, {.norm = &norm});
    return;
  }
  device.normalize(residual, norm, buffers.normed);
  clamp_in_place(device, buffers.normed, projection.input);
  device.linear(buffers.normed, *projection.matrix, output, {});
}

void VisionBlock::add_term(Device& device, const Rows& input, const Projection& projection, const Vector* scale,
                           const Norm& norm, const Rows& term, const Rows& residual) {
  if (!norm.weight) {
    device.linear(input, *projection.matrix, residual, {.accumulate = true, .output_scale = scale});
    return;
  }
  clamp_in_place(device, input, projection.input);
  device.linear(input, *projection.matrix, term, {});
  clamp_in_place(device, term, projection.output);
  device.residual_ops().add_normed(term, {.norm = &norm, .base = residual}, residual);
}

void VisionBlock::write_qkv(Device& device, const Rows& residual, Arena scratch, const Rows& qkv) const {
  if (qkv_.size() == 1) {
    device.linear(residual, *qkv_.front().matrix, qkv, {.norm = &attention_norm_, .output_scale = qkv_scale_.get()});
  } else {
    const Buffers buffers = carve(scratch, residual.count);
    const Rows part = view(buffers.part, qkv.count, qkv.width / 3);
    for (int index = 0; index < std::ssize(qkv_); ++index) {
      project(device, residual, attention_norm_, qkv_[index], buffers, part);
      device.grid_ops().clamp(part, qkv_[index].output, qkv, index * part.width);
    }
  }
  if (norms_each_head_) {
    device.grid_ops().normalize_heads(qkv, shape_.heads, shape_.hidden_size / shape_.heads, query_norm_, key_norm_);
  } else if (query_norm_.weight) {
    device.normalize_columns(qkv, 0, residual.width, query_norm_);
    device.normalize_columns(qkv, residual.width, residual.width, key_norm_);
  }
}

void VisionBlock::finish(Device& device, const Rows& attended, Arena scratch, const Rows& residual) const {
  const Buffers buffers = carve(scratch, residual.count);
  const Rows& inner = buffers.inner;
  add_term(device, attended, attention_output_, attention_scale_.get(), attention_output_norm_, buffers.term, residual);
  if (gate_.matrix) {
    const Rows gates = view(buffers.part, inner.count, inner.width);
    project(device, residual, mlp_norm_, gate_, buffers, gates);
    clamp_in_place(device, gates, gate_.output);
    project(device, residual, mlp_norm_, up_, buffers, inner);
    clamp_in_place(device, inner, up_.output);
    device.grid_ops().apply_gates(gates, activation_, inner);
  } else {
    device.linear(residual, *up_.matrix, inner, {.norm = &mlp_norm_, .activation = activation_});
  }
  add_term(device, inner, down_, mlp_scale_.get(), mlp_output_norm_, buffers.term, residual);
}

}  // namespace tailrace
