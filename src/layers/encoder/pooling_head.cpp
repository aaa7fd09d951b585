#include "layers/encoder/pooling_head.h"

#include <utility>

namespace tailrace {

PoolingHead::PoolingHead(const PoolingHeadSpec& spec, WeightList& weights)
    : poolings_(spec.poolings), widths_{spec.pooled_width()} {
  for (const HeadLayerSpec& layer : spec.layers) {
    layers_.push_back(
        {weights.add_vector(layer.weight), add_if_stored(layer.bias, weights), layer.activation, layer.adds_input});
    widths_.push_back(layer.outputs());
  }
}

std::size_t PoolingHead::scratch_bytes(int texts) const {
  Arena scratch;
  for (const int width : widths_) scratch.take_rows(DType::f32, texts, width);
  return scratch.bytes();
}

Rows PoolingHead::run(Device& device, const Rows& rows, const PackedTexts& texts, Arena scratch) const {
  Rows result = scratch.take_rows(DType::f32, texts.count, widths_.front());
  for (int index = 0; index < std::ssize(poolings_); ++index) {
    device.encoder_ops().pool(rows, texts, poolings_[index], result, index * rows.width);
  }
  for (std::size_t index = 0; index < layers_.size(); ++index) {
    const Rows input = std::exchange(result, scratch.take_rows(DType::f32, texts.count, widths_[index + 1]));
    device.encoder_ops().project(input, layers_[index], result);
  }
  return result;
}

}  // namespace tailrace
