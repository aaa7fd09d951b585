#include "models/vision/qwen_vit.h"

#include "models/readers/decoder.h"

namespace tailrace {
namespace {

constexpr int kMaxFrames = 16;

}  // namespace

void read_qwen_blocks_and_heads(const Config& config, int usual_depth, TowerSettings& settings) {
  reject_other_towers(config);
  // transformers takes the usual names too, and prefers them.
  settings.layers =
      config.integer("num_hidden_layers", 1, kMaxCount, config.integer("depth", 1, kMaxCount, usual_depth));
  const std::string heads_key = config.has("num_attention_heads") ? "num_attention_heads" : "num_heads";
  settings.heads = read_grid_heads(config, heads_key, 16, settings.hidden_size);
  for (const char* key : {"in_channels", "in_chans"}) {
    if (config.integer(key, 1, kMaxCount, 3) != 3) config.reject(key, "images have 3");
  }
}

TowerSpec start_qwen_tower(const Config& config, const VisionReader& reader, const std::string& name, bool biased) {
  const TowerSettings& settings = reader.settings();
  const Extent& patch = settings.patch_size;
  const Extent frames = tower_extent(config, "temporal_patch_size", kMaxFrames, 2);
  TowerSpec tower;
  tower.shape = {config.integer("spatial_merge_size", 1, kMaxMerge, 2) * patch.size, patch.size,
                 settings.hidden_size.size, settings.intermediate_size.size, settings.heads};
  tower.activation = settings.activation;
  tower.patch_projection = reader.convolution(name + "patch_embed.proj", {{3, "3"}, frames, patch, patch}, biased);
  tower.grid = {.frames = frames.size, .rope_base = read_tower_rope_base(config, 10000)};
  return tower;
}

}  // namespace tailrace
