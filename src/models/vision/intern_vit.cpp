#include "models/vision/intern_vit.h"

#include <cmath>

namespace tailrace {

bool has_layer_norms(const Config& vision_config, const char* fallback) {
  const std::string type = vision_config.text("norm_type", fallback);
  if (type != "layer_norm" && type != "rms_norm") {
    vision_config.reject("norm_type", "should be \"layer_norm\" or \"rms_norm\"");
  }
  return type == "layer_norm";
}

TowerSpec start_intern_vit(const VisionReader& reader, const InternVitNames& names) {
  const TowerSettings& settings = reader.settings();
  const Extent one{1, "1"};
  TowerSpec tower = reader.start_tower(names.convolution, true);
  tower.mean = {0.485F, 0.456F, 0.406F};
  tower.deviation = {0.229F, 0.224F, 0.225F};
  tower.class_token = reader.tensor(names.class_token, {one, one, settings.hidden_size});
  tower.positions = reader.tensor(names.positions, {one, settings.tokens(true), settings.hidden_size});
  return tower;
}

void keep_selected_blocks(const Config& config, const std::string& key, TowerSpec& tower) {
  const auto layers = static_cast<int>(tower.blocks.size());
  const int selected = config.integer(key, -layers - 1, layers, -1);
  tower.blocks.resize(selected < 0 ? layers + 1 + selected : selected);
}

ProjectorSpec read_intern_projector(const VisionReader& reader, const Config& config, const InternProjectorNames& names,
                                    const Extent& decoder_hidden_size) {
  ProjectorSpec projector;
  const double ratio = config.number("downsample_ratio", 1.0 / kMaxMerge, 1, 0.5);
  const int grid_side = reader.settings().grid_side.size;
  projector.merge = static_cast<int>(std::lround(1 / ratio));
  if (projector.merge * ratio != 1 || grid_side % projector.merge != 0) {
    config.reject("downsample_ratio", concat("should be 1 over a divisor of a tile's ", grid_side, " patches a side"));
  }
  const Extent features = reader.settings().merged_width(projector.merge);
  projector.norm = {reader.tensor(names.norm + ".weight", {features}), reader.tensor(names.norm + ".bias", {features}),
                    1e-5F};
  projector.hidden = reader.linear(names.hidden, decoder_hidden_size, features);
  projector.output = reader.linear(names.output, decoder_hidden_size, decoder_hidden_size);
  return projector;
}

}  // namespace tailrace
