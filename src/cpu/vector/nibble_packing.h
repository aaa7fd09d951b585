#pragma once

#include "cpu/vector/kernels.h"
#include "device/common/quantized_view.h"

// These write NibbleLayout. Outputs that a block lacks get scales of zero.
namespace tailrace::cpu {

/// Where a packed group lies in a QuantizedView.
struct GroupSource {
  /// -1 gives weights of zero.
  int stored_group = 0;
  int first_input = 0;
  /// If not null, these are its inputs instead, as in `InputOrder::columns`.
  const std::int32_t* columns = nullptr;
};

/// One group of one block. Both `first_output` and `outputs` are multiples of 8.
void repack_group(const QuantizedView& view, const GroupSource& source, int first_output, int outputs,
                  const NibbleLayout& layout, std::byte* destination);

/// A whole block.
void repack_fp4_block(const MatrixSlice& block, int first_input, int inputs, const NibbleLayout& layout,
                      std::byte* destination);

/// Rounds a whole block of dense weights, each row less `centre`, to the nearest 4-bit ones.
void round_block(const Kernels& kernels, const WeightBlock& block, const float* centre, const NibbleLayout& layout,
                 std::byte* destination);

}  // namespace tailrace::cpu
