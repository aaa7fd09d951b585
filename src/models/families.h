#pragma once

#include <string_view>

#include "models/decoder_reader.h"

namespace tailrace {

struct Family {
  /// Ours, as `Model::family` gives it.
  std::string_view name;
  /// How config.json names it.
  std::string_view model_type;
  std::string_view architecture;
  DecoderSpec (*read)(const DecoderSource& source);
};

/// Throws CheckpointError, listing the families, if the config names none of them.
const Family& find_family(const Config& config);

// Each is defined in the file of its name.
DecoderSpec read_llama(const DecoderSource& source);
DecoderSpec read_qwen2(const DecoderSource& source);
DecoderSpec read_internlm2(const DecoderSource& source);
DecoderSpec read_glm4(const DecoderSource& source);

}  // namespace tailrace
