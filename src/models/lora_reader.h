#pragma once

#include <map>
#include <memory>
#include <string>

#include "layers/decoder_spec.h"

namespace tailrace {

/// Checks the PEFT adapters in `folders`, which are listed by name, against the decoder. Reads no weight.
/// Null if there are none. Throws CheckpointError for one that we do not run, or that does not fit.
std::shared_ptr<const LoraSpec> read_loras(const std::map<std::string, std::string>& folders,
                                           const DecoderSpec& decoder);

}  // namespace tailrace
