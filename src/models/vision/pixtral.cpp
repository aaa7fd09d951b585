#include "models/vision/pixtral.h"

#include <algorithm>
#include <cstdint>
#include <string>
#include <utility>

#include "models/families.h"
#include "models/readers/vision.h"
#include "models/vision/head_padding.h"

namespace tailrace {
namespace {

TowerSettings read_pixtral_settings(const Config& config) {
  if (config.text("model_type", "pixtral") != "pixtral") config.reject("model_type", R"(should be "pixtral")");
  reject_other_towers(config);
  if (config.integer("num_channels", 1, kMaxCount, 3) != 3) config.reject("num_channels", "images have 3");
  TowerSettings settings;
  settings.hidden_size = tower_extent(config, "hidden_size", kMaxTowerWidth, 1024);
  settings.intermediate_size = tower_extent(config, "intermediate_size", kMaxWidth, 4096);
  settings.patch_size = tower_extent(config, "patch_size", kMaxPatchSize, 16);
  settings.layers = config.integer("num_hidden_layers", 1, kMaxCount, 24);
  settings.heads = read_grid_heads(config, "num_attention_heads", 16, settings.hidden_size);
  settings.norm_epsilon = 1e-5F;
  const std::string activation = config.text("hidden_act", "gelu");
  if (activation != "silu" && activation != "gelu") config.reject("hidden_act", R"(should be "silu" or "gelu")");
  settings.activation = activation == "gelu" ? Activation::gelu : Activation::none;
  return settings;
}

VisionBlockSpec read_pixtral_block(const VisionReader& reader, const std::string& name) {
  const TowerSettings& settings = reader.settings();
  const Extent& hidden_size = settings.hidden_size;
  const auto square = [&](const char* part) {
    return reader.linear(concat(name, "attention.", part, "_proj"), hidden_size, hidden_size, false);
  };
  VisionBlockSpec block;
  block.attention_norm = reader.norm(name + "attention_norm", false);
  block.qkv = stacked({square("q"), square("k"), square("v")});
  block.attention_output = square("o");
  block.mlp_norm = reader.norm(name + "ffn_norm", false);
  block.gate = reader.linear(name + "feed_forward.gate_proj", settings.intermediate_size, hidden_size, false);
  block.up = reader.linear(name + "feed_forward.up_proj", settings.intermediate_size, hidden_size, false);
  block.down = reader.linear(name + "feed_forward.down_proj", hidden_size, settings.intermediate_size, false);
  if (settings.activation == Activation::none) block.up = gated(stacked({std::exchange(block.gate, {}), block.up}));
  return block;
}

TowerSpec read_pixtral_tower(const Config& config, const VisionReader& reader, const std::string& name, int merge) {
  const TowerSettings& settings = reader.settings();
  const Extent& patch = settings.patch_size;
  TowerSpec tower;
  tower.shape = {merge * patch.size, patch.size, settings.hidden_size.size, settings.intermediate_size.size,
                 settings.heads};
  tower.mean = {0.48145466F, 0.4578275F, 0.40821073F};
  tower.deviation = {0.26862954F, 0.26130258F, 0.27577711F};
  tower.activation = settings.activation;
  tower.patch_projection = reader.convolution(name + "patch_conv", {{3, "3"}, patch, patch}, false);
  tower.first_norm = reader.norm(name + "ln_pre", false);
  const int side = ceil_div(tower_extent(config, "image_size", kMaxTileSize, 1024).size, tower.shape.tile_size);
  tower.grid = {.rope_base = read_tower_rope_base(config, 10000),
                .staggers_axes = true,
                .uses_m_rope = false,
                .breaks_lines = true,
                .most_tiles = std::min(side * side, GridSettings{}.most_tiles)};
  for (int layer = 0; layer < settings.layers; ++layer) {
    tower.blocks.push_back(read_pixtral_block(reader, concat(name, "transformer.layers.", layer, ".")));
  }
  pad_heads(tower);
  return tower;
}

ProjectorSpec read_pixtral_projector(const Config& config, const VisionReader& reader, const std::string& name,
                                     int merge, const DecoderSpec& decoder) {
  if (config.text("projector_hidden_act", "gelu") != "gelu") {
    config.reject("projector_hidden_act", R"(Tailrace runs this projector with "gelu" only)");
  }
  const Extent& hidden_size = reader.settings().hidden_size;
  const Extent text_size{decoder.shape.hidden_size, "text_config.hidden_size"};
  const bool biased = config.flag("multimodal_projector_bias", false);
  ProjectorSpec projector;
  projector.merge = merge;
  projector.norm = reader.norm(name + "norm", false);
  projector.norm->epsilon = decoder.final_norm.epsilon;
  // Its inputs go channel by channel, and ours patch by patch.
  projector.merging = with_axes_reordered(
      reader.linear(name + "patch_merger.merging_layer", hidden_size, reader.settings().merged_width(merge), false),
      {hidden_size.size, hidden_size.size, std::int64_t{merge} * merge}, {0, 2, 1});
  projector.hidden = reader.linear(name + "linear_1", text_size, hidden_size, biased);
  projector.output = reader.linear(name + "linear_2", text_size, text_size, biased);
  return projector;
}

}  // namespace

VisionSpec read_pixtral(const DecoderSource& source, const DecoderSpec& decoder) {
  const Config& config = source.config;
  const Config tower_config = nested_config(config, "vision_config");
  const VisionReader reader(source.tensors, read_pixtral_settings(tower_config));
  const int layers = reader.settings().layers;
  const int taken = config.integer("vision_feature_layer", -kMaxCount, kMaxCount, -1);
  if (taken != -1 && taken != layers) config.reject("vision_feature_layer", "Tailrace takes this tower's last layer");
  const int merge = config.integer("spatial_merge_size", 1, kMaxMerge, 2);
  const std::string prefix = source.tensors.has_module("model.vision_tower") ? "model." : "";
  return {.tower = read_pixtral_tower(tower_config, reader, prefix + "vision_tower.", merge),
          .projector = read_pixtral_projector(config, reader, prefix + "multi_modal_projector.", merge, decoder)};
}

}  // namespace tailrace
