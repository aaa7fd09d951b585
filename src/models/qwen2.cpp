#include "models/families.h"
#include "models/llama.h"
#include "models/standard_config.h"

namespace tailrace {

DecoderSpec read_qwen2(const DecoderSource& source) {
  const StandardDefaults defaults{.max_positions = 32768, .use_sliding_window = false};
  return read_llama_layout({source, read_standard_settings(source.config, defaults)}, {.qkv = true});
}

}  // namespace tailrace
