#pragma once

#include <set>

#include "base/stored_matrix.h"

namespace tailrace {

/// As configs write it: one group holds all of a matrix's inputs.
inline constexpr int kOneGroup = -1;

inline constexpr int kMxfp4Group = 32;
inline constexpr int kNvfp4Group = 16;

/// What only a config can tell of how to read quantised tensors.
struct QuantizationHints {
  /// What to add to GPTQ's stored zero points.
  int gptq_zero_offset = 1;
  /// Whether a zero point of 0 may have overwritten others, as it does in AutoGPTQ's packer.
  bool gptq_zeros_overflow = false;
  /// Whether FP8 weights are divided by their scales.
  bool scales_divide = false;
  /// Where the last group is short, the scales' shape fits several sizes.
  std::set<int> group_sizes;
  /// Of FP8 by block.
  int block_outputs = 128;
  int block_inputs = 128;
  /// Without these tensors, the rest would read as a sound matrix with other weights.
  bool needs_group_indices = false;
  bool needs_zero_points = false;
  /// Unless the config says so, bytes beside a scale need not be plain integers.
  bool has_int8 = false;
};

/// What the linears taken so far have shown.
struct FoundQuantization {
  /// Never `dense`.
  std::set<WeightFormat> formats;
  /// Of 4-bit integers.
  std::set<int> group_sizes;
};

}  // namespace tailrace
