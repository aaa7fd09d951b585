#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "checkpoint/config.h"

namespace tailrace {

/// A published weight format that we know and cannot run.
struct MissingFormat {
  /// The field that shows it.
  std::string key;
  std::string_view name;
  std::string_view weights;
};

/// `quantization` is a `quantization_config`, or the object of that purpose in ModelOpt's hf_quant_config.json.
std::optional<MissingFormat> find_missing_format(const Config& quantization);

/// Throws CheckpointError if it declares such a format.
void reject_missing_format(const Config& quantization);

}  // namespace tailrace
