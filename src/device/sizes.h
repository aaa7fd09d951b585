#pragma once

#include <cstddef>
#include <memory>
#include <string>

#include "device/needs.h"
#include "device/weights.h"

namespace tailrace {

/// What a kind of device can do, and the sizes of step that suit it.
struct DeviceTraits {
  /// Calls return before their work is done, so planning a step ahead pays.
  bool runs_ahead = false;
  /// Its memory is committed on use, and shared with other programs.
  bool shares_memory = false;
  /// A row has the same bits in any batch.
  bool isolates_rows = false;
  /// A shortlisted head pays for each row that it serves, whatever the step's other rows need.
  bool shortlists_each_row = false;
  /// The default of `max_batch_size`, given ample memory.
  int sequences = 0;
  /// The most rows of prompts in a step, and the most that a vision tower multiplies at once.
  int prompt_rows = 0;
  int tower_rows = 0;
  /// The inputs of a matrix are a multiple of this, unless it is `padded`.
  int input_multiple = 1;
  /// The multiply-adds of a GEMM, and of attention, that take as long as reading one byte of memory.
  double gemm_intensity = 1;
  double attention_intensity = 1;
};

/// All of a device that planning needs, which can be known without the hardware.
class DeviceSizes {
 public:
  virtual ~DeviceSizes() = default;

  /// For people: "NVIDIA L4 (cuda:0, sm80 kernels)".
  virtual std::string description() const = 0;
  virtual DeviceTraits traits() const = 0;
  virtual std::size_t free_bytes() const = 0;
  /// The type of the rows between ops, for a model of the 16-bit `compute_type`. The residual and logits are f32.
  virtual DType activation_type(DType compute_type) const = 0;
  /// To what a count of decoding sequences, or of their rows, is padded so that few CUDA graphs serve all.
  virtual int padded_decode_count(int count) const = 0;

  virtual std::unique_ptr<WeightList> create_weight_list() = 0;
  // These two throw CheckpointError for a shape that this device cannot run.
  virtual std::size_t page_bytes(const AttentionShape& shape) const = 0;
  /// What `Device::reserve` takes, with what graphs and libraries will.
  virtual std::size_t workspace_bytes(const Needs& needs) const = 0;
};

}  // namespace tailrace
