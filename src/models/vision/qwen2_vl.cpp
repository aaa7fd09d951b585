// Qwen2-VL and Qwen2.5-VL: a tower that takes each picture whole, and Qwen2 with M-RoPE.
#include <algorithm>
#include <cstdint>
#include <numeric>
#include <string>
#include <vector>

#include "models/families.h"
#include "models/readers/standard_config.h"
#include "models/readers/vision.h"
#include "models/text/llama.h"
#include "models/vision/qwen_vit.h"

namespace tailrace {
namespace {

constexpr StandardDefaults kDecoderDefaults{.sizes = {152064, 8192, 29568, 80, 64, 8},
                                            .max_positions = 32768,
                                            .norm_epsilon = 1e-5,
                                            .rope_base = 1e6,
                                            .window_rule = WindowRule::later_layers,
                                            .use_sliding_window = false,
                                            .window = 4096,
                                            .max_window_layers = 80};

enum class Release : std::uint8_t { qwen2, qwen2_5 };

std::vector<std::int32_t> read_axes(const Config& config, int pairs) {
  const std::string key = "mrope_section";
  const Config rope = rope_scaling_of(config);
  if (rope.flag("mrope_interleaved", false)) rope.reject("mrope_interleaved", "this family's sections are whole runs");
  const std::vector<std::int64_t> sections = rope.has(key) ? rope.sizes(key) : std::vector<std::int64_t>{16, 24, 24};
  if (sections.size() != 3 || std::accumulate(sections.begin(), sections.end(), 0.0) != pairs) {
    rope.reject(key, concat("should share a head's ", pairs, " pairs among time, height and width"));
  }
  std::vector<std::int32_t> axes;
  for (std::int32_t axis = 0; axis < 3; ++axis) axes.insert(axes.end(), sections[axis], axis);
  return axes;
}

/// The published checkpoints keep the decoder's fields at the top; transformers now nests them, and its tensors too.
DecoderSpec read_decoder(const DecoderSource& whole) {
  const Config config = whole.config.has("text_config") ? whole.config.object("text_config") : whole.config;
  LlamaLayout layout{.settings = read_standard_settings(config, kDecoderDefaults), .biases = {.qkv = true}};
  layout.settings.rope.axes = read_axes(config, layout.settings.rope.dimensions / 2);
  layout.settings.tied_embeddings |= whole.config.flag("tie_word_embeddings", false);
  if (whole.tensors.contains("model.language_model.norm.weight")) layout.body = "model.language_model.";
  return read_llama_layout({config, whole.tensors, ""}, layout);
}

TowerSettings read_qwen_settings(const Config& config, Release release) {
  TowerSettings settings;
  settings.patch_size = tower_extent(config, "patch_size", kMaxPatchSize, 14);
  if (release == Release::qwen2) {
    settings.hidden_size = tower_extent(config, "embed_dim", kMaxTowerWidth, 1280);
    settings.intermediate_size = {static_cast<int>(settings.hidden_size.size * config.number("mlp_ratio", 1, 64, 4)),
                                  concat(settings.hidden_size.formula, " * ", config.path_of("mlp_ratio"))};
    settings.activation = read_activation(config, "quick_gelu");
  } else {
    settings.hidden_size = tower_extent(config, "hidden_size", kMaxTowerWidth, 3584);
    settings.intermediate_size = tower_extent(config, "intermediate_size", kMaxWidth, 3420);
    settings.activation = Activation::none;
    if (const std::string name = config.text("hidden_act", "silu"); name != "silu" && name != "swish") {
      config.reject("hidden_act", "Tailrace runs this tower with \"silu\" only");
    }
  }
  read_qwen_blocks_and_heads(config, 32, settings);
  return settings;
}

VisionBlockSpec read_qwen_block(const VisionReader& reader, const std::string& name, Release release) {
  const Extent& hidden_size = reader.settings().hidden_size;
  const Extent& intermediate_size = reader.settings().intermediate_size;
  VisionBlockSpec block;
  if (release == Release::qwen2) {
    block = reader.start_block(name, reader.norm(name + "norm2"));
  } else {
    block.mlp_norm = reader.norm(name + "norm2", false);
    block.up = gated(stacked({reader.linear(name + "mlp.gate_proj", intermediate_size, hidden_size),
                              reader.linear(name + "mlp.up_proj", intermediate_size, hidden_size)}));
    block.down = reader.linear(name + "mlp.down_proj", hidden_size, intermediate_size);
  }
  block.attention_norm = reader.norm(name + "norm1", release == Release::qwen2);
  block.qkv = reader.linear(name + "attn.qkv", {3 * hidden_size.size, "3 * " + hidden_size.formula}, hidden_size);
  block.attention_output = reader.linear(name + "attn.proj", hidden_size, hidden_size);
  return block;
}

/// Returns a window's side, in features.
int read_qwen_windows(const Config& config, TowerSpec& tower) {
  const std::string key = "fullatt_block_indexes";
  const std::vector<std::int64_t> full = config.has(key) ? config.sizes(key) : std::vector<std::int64_t>{7, 15, 23, 31};
  for (int layer = 0; layer < std::ssize(tower.blocks); ++layer) {
    tower.blocks[layer].windowed = std::ranges::find(full, layer) == full.end();
  }
  const int pixels = config.integer("window_size", 1, kMaxTileSize, 112);
  if (pixels < tower.shape.tile_size) {
    config.reject("window_size", concat("should be at least a token's ", tower.shape.tile_size, " pixels"));
  }
  return pixels / tower.shape.tile_size;
}

VisionSpec read_qwen_vision(const DecoderSource& source, const Extent& decoder_hidden_size, Release release) {
  const Config config = nested_config(source.config, "vision_config");
  const std::string name = source.tensors.contains("model.visual.merger.ln_q.weight") ? "model.visual." : "visual.";
  const VisionReader reader(source.tensors, read_qwen_settings(config, release));
  const TowerSettings& settings = reader.settings();

  VisionSpec vision;
  TowerSpec& tower = vision.tower;
  tower = start_qwen_tower(config, reader, name, false);
  tower.mean = {0.48145466F, 0.4578275F, 0.40821073F};
  tower.deviation = {0.26862954F, 0.26130258F, 0.27577711F};
  for (int layer = 0; layer < settings.layers; ++layer) {
    tower.blocks.push_back(read_qwen_block(reader, concat(name, "blocks.", layer, "."), release));
  }
  if (release == Release::qwen2_5) {
    tower.grid.value().window = read_qwen_windows(config, tower);
    tower.grid.value().ticks_per_second = config.number("tokens_per_second", 0.001, 1000, 4);
  }

  const int merge = tower.shape.grid_side();
  const Extent features = settings.merged_width(merge);
  vision.projector.merge = merge;
  vision.projector.norm = reader.norm(name + "merger.ln_q", release == Release::qwen2);
  vision.projector.hidden = reader.linear(name + "merger.mlp.0", features, features);
  vision.projector.output = reader.linear(name + "merger.mlp.2", decoder_hidden_size, features);
  return vision;
}

ModelParts read_parts(const DecoderSource& source, bool language_model_only, Release release) {
  ModelParts parts{.decoder = read_decoder(source)};
  if (language_model_only) {
    source.tensors.ignore_containing("visual.");
  } else {
    parts.vision = read_qwen_vision(source, {parts.decoder.shape.hidden_size, "hidden_size"}, release);
  }
  return parts;
}

}  // namespace

ModelParts read_qwen2_vl(const DecoderSource& source, bool language_model_only) {
  return read_parts(source, language_model_only, Release::qwen2);
}

ModelParts read_qwen2_5_vl(const DecoderSource& source, bool language_model_only) {
  return read_parts(source, language_model_only, Release::qwen2_5);
}

}  // namespace tailrace
