#pragma once

#include <algorithm>

#include "base/error.h"
#include "cuda/attention/page_layout.h"
#include "cuda/weights/packed.h"
#include "device/input_order.h"

// The shapes that a card takes, and their sizes there. It needs no CUDA, so that any build can plan for a card.

namespace tailrace::cuda {

/// The kernels read a row 16 bytes at a time, so a product's inputs are a multiple of this.
inline constexpr int kInputMultiple = 8;

/// Points to no memory yet.
inline PackedMatrix packed_shape(const MatrixSource& source, DType compute_type) {
  const WeightFormat format = source.slices.front().stored->format;
  const InputOrder order(source);
  const int group_size = order.empty() ? source.group_size() : order.group_size();
  return {.compute_type = compute_type,
          .gated = source.gated,
          .outputs = source.stacked_outputs(),
          .inputs = order.empty() ? round_up(source.inputs(), kInputMultiple) : order.inputs(),
          .group_size = format == WeightFormat::dense ? 0 : group_size,
          .fp8 = format == WeightFormat::fp8,
          .shortlisted = source.shortlisted};
}

/// Of a scattered matrix: its `input_order`, then each slice's stored groups, which loading reads.
inline std::size_t order_words(const MatrixSource& source, const PackedMatrix& packed) {
  return packed.inputs + source.slices.size() * (packed.inputs / packed.group_size);
}

inline bool has_bias(const MatrixSource& source) {
  return source.biased &&
         std::ranges::any_of(source.slices, [](const MatrixSlice& slice) { return slice.stored->bias.has_value(); });
}

/// Throws CheckpointError for a shape that the kernels do not cover.
inline std::size_t cache_page_bytes(const AttentionShape& shape) {
  if (shape.head_size != 64 && shape.head_size != 128) {
    throw CheckpointError(concat("This model's attention heads have ", shape.head_size,
                                 " dimensions, and the CUDA kernels take 64 or 128. Use device='cpu'."));
  }
  const CardPage page{shape.head_size, shape.numerics.cache_bits};
  // Prompts read a quantised cache through one more layer, of 16 bits.
  const std::size_t wide_bytes = page.quantized() ? CardPage{shape.head_size, 16}.bytes() : 0;
  return (static_cast<std::size_t>(page.bytes()) * shape.layers + wide_bytes) * shape.kv_heads;
}

}  // namespace tailrace::cuda
