#pragma once

#include <string>

#include "models/families.h"

namespace tailrace {

/// The tensors of an MTP head outside its layer.
struct MtpNames {
  std::string embedding_norm;
  std::string hidden_norm;
  std::string projection;
  std::string final_norm;
};

/// `layer` has attention of either kind, and then an MLP or experts.
DrafterSpec mtp_head(const DecoderReader& reader, const DecoderSpec& target, const MtpNames& names, LayerSpec layer);

/// Reads a decoder whose checkpoint may hold an MTP head as DeepSeek-V3's does: as one more layer, after the last.
ModelParts read_with_next_layer(const DecoderSource& source, const LlamaLayout& layout);

}  // namespace tailrace
