#pragma once

#include <string>

#include "models/readers/vision.h"

// What InternVL's two layouts share: its authors', in internvl2.cpp, and transformers', in internvl.cpp.
namespace tailrace {

/// Whether the tower's `norm_type` is LayerNorm rather than RMSNorm.
bool has_layer_norms(const Config& vision_config, const char* fallback);

struct InternVitNames {
  std::string convolution;
  std::string class_token;
  std::string positions;
};

/// A tower without its blocks.
TowerSpec start_intern_vit(const VisionReader& reader, const InternVitNames& names);

/// The field `key` is an index into the first block's input and every block's output. Later blocks are never loaded.
void keep_selected_blocks(const Config& config, const std::string& key, TowerSpec& tower);

struct InternProjectorNames {
  std::string norm;
  std::string hidden;
  std::string output;
};

ProjectorSpec read_intern_projector(const VisionReader& reader, const Config& config, const InternProjectorNames& names,
                                    const Extent& decoder_hidden_size);

}  // namespace tailrace
