#pragma once

#include "cpu/vector/kernels.h"
#include "cpu/weights.h"

// These write NibbleLayout. Outputs that a block lacks get scales of zero.
namespace tailrace::cpu {

/// The view's first group, for one block. Both `first_output` and `outputs` are multiples of 8.
void repack_group(const QuantizedView& view, int first_output, int outputs, const NibbleLayout& layout,
                  std::byte* destination);

/// Rounds a whole block of dense weights to the nearest 4-bit ones.
void round_block(const Kernels& kernels, const WeightBlock& block, const NibbleLayout& layout, std::byte* destination);

}  // namespace tailrace::cpu
