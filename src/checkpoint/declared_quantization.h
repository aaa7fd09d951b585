#pragma once

#include <filesystem>
#include <set>
#include <string>
#include <vector>

#include "checkpoint/config.h"

namespace tailrace {

/// What a checkpoint's configs say of its quantisation.
class DeclaredQuantization {
 public:
  /// Reads the `quantization_config` of each of `configs`, and the folder's quantize_config.json. Throws
  /// CheckpointError if they declare a format that we do not run.
  DeclaredQuantization(const std::filesystem::path& folder, const std::vector<Config>& configs);

  int gptq_zero_offset() const { return gptq_zero_offset_; }

  /// Throws CheckpointError if the configs contradict what was found in the tensors. `format` is "hf", "awq" or "gptq".
  void check_agrees(const std::string& format, const std::set<int>& group_sizes) const;

 private:
  void read_gptq(const Config& quantization);

  std::vector<Config> declarations_;
  int gptq_zero_offset_ = 1;
};

}  // namespace tailrace
