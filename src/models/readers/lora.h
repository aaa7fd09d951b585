#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "layers/decoder_spec.h"

namespace tailrace {

enum class TowerUse : std::uint8_t { none, left_out, runs };

/// Checks the PEFT adapters in `folders`, which are listed by name, against the decoder, and adds to `notices` what
/// goes unused. Throws CheckpointError for one that we do not run, or that does not fit.
std::vector<Lora> read_loras(const std::map<std::string, std::string>& folders, const DecoderSpec& decoder,
                             TowerUse tower, std::vector<std::string>& notices);

}  // namespace tailrace
