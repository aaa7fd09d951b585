#include "layers/vision/block.h"

#include <algorithm>

#include "device/common/arena.h"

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

}  // namespace

VisionBlock::VisionBlock(const VisionSpec& vision, const VisionBlockSpec& spec, const LayerSetup& setup)
    : windowed_(spec.windowed),
      activation_(vision.tower.activation),
      attention_norm_(add_norm(spec.attention_norm, setup.weights)),
      qkv_(setup.weights.add_matrix(spec.qkv, vision.compute_type)),
      query_norm_(add_norm(spec.query_norm, setup.weights)),
      key_norm_(add_norm(spec.key_norm, setup.weights)),
      attention_output_(setup.weights.add_matrix(spec.attention_output, vision.compute_type)),
      attention_scale_(add_if_stored(spec.attention_scale, setup.weights)),
      mlp_norm_(add_norm(spec.mlp_norm, setup.weights)),
      up_(setup.weights.add_matrix(widened(spec.up, setup.device.traits().input_multiple), vision.compute_type)),
      down_(setup.weights.add_matrix(with_padding(spec.down), vision.compute_type)),
      mlp_scale_(add_if_stored(spec.mlp_scale, setup.weights)) {}

void VisionBlock::declare(Needs& needs, int rows) const {
  for (const auto* matrix : {&qkv_, &attention_output_, &up_, &down_}) needs.matrices.push_back({matrix->get(), rows});
}

void VisionBlock::write_qkv(Device& device, const Rows& residual, const Rows& qkv) const {
  device.linear(residual, *qkv_, qkv, {.norm = &attention_norm_});
  if (!query_norm_.weight) return;
  device.normalize_columns(qkv, 0, residual.width, query_norm_);
  device.normalize_columns(qkv, residual.width, residual.width, key_norm_);
}

void VisionBlock::finish(Device& device, const Rows& attended, const Rows& scratch, const Rows& residual) const {
  const Rows inner = view(scratch, residual.count, inner_width());
  device.linear(attended, *attention_output_, residual, {.accumulate = true, .output_scale = attention_scale_.get()});
  device.linear(residual, *up_, inner, {.norm = &mlp_norm_, .activation = activation_});
  device.linear(inner, *down_, residual, {.accumulate = true, .output_scale = mlp_scale_.get()});
}

}  // namespace tailrace
