#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "base/stored_tensor.h"

namespace tailrace {

enum class WeightFormat : std::uint8_t {
  /// `weight` is float [outputs, inputs].
  dense,
  /// `weight` is int32 [inputs, outputs / 8], `zeros` int32 [groups, outputs / 8] and `scales` float [groups, outputs].
  /// Nibbles 0 to 7 of word c hold outputs 8c + (0, 2, 4, 6, 1, 3, 5, 7). A weight is (nibble - zero) * scale.
  awq,
  /// `weight` is int32 [inputs / 8, outputs], and nibble i of row r holds input 8r + i. `zeros` and `scales` are as in
  /// AWQ, but nibble i of word c holds output 8c + i. A weight is (nibble - zero) * scale.
  gptq,
  /// compressed-tensors' packing. `weight` is int32 [outputs, inputs / 8], and nibble i of word c holds input 8c + i.
  /// `scales` is float [outputs, groups]. `zeros` is int32 [outputs / 8, groups], where nibble i of row r holds output
  /// 8r + i; without a source, every zero point is 8. A weight is (nibble - zero) * scale.
  packed_int4,
  /// `weight` is E4M3 [outputs, inputs]. `scales` is float, with one for each `scale_outputs` x `scale_inputs` weights.
  fp8,
  /// As fp8, but `weight` is int8.
  int8,
  /// `weight` is uint8 [outputs, inputs / 2] of E2M1 codes, the low nibble first. `scales` is uint8 [outputs,
  /// inputs / 32]. A weight is code * 2^(scale - 127).
  mxfp4,
  /// `weight` is as in MXFP4, and `scales` is E4M3 [outputs, inputs / 16]. A weight is code * scale * `global_scale`.
  nvfp4,
};

/// One linear layer of a checkpoint, its shapes and types already checked.
struct StoredMatrix {
  WeightFormat format = WeightFormat::dense;
  int outputs = 0;
  int inputs = 0;
  /// The groups to pack in: 32, 64 or 128, and it divides `inputs` and `scale_inputs`. Unused when dense.
  int group_size = 0;
  /// 1 in GPTQ's first format. Each word of `zeros` gains this times 0x11111111, with carries, before it is read.
  int zero_offset = 0;
  StoredTensor weight;
  StoredTensor zeros;
  StoredTensor scales;
  /// Float [outputs].
  std::optional<StoredTensor> bias;
  int scale_outputs = 0;  // The outputs that share a stored scale; the last run may be short. 0 stands for 1.
  int scale_inputs = 0;   // Likewise the inputs. 0 stands for `group_size`.
  /// Null if each group's inputs are adjacent. Otherwise [inputs]: the group of each.
  std::shared_ptr<const std::vector<std::int32_t>> input_groups = nullptr;
  /// Of NVFP4: one factor for the whole matrix.
  float global_scale = 1;
};

}  // namespace tailrace
