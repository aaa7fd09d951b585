// Qwen3-VL, with DeepStack, and Qwen3.5, which has its tower without. Both interleave M-RoPE's axes.
#include <cmath>
#include <cstdint>
#include <string>
#include <vector>

#include "models/families.h"
#include "models/readers/experts.h"
#include "models/readers/standard_config.h"
#include "models/readers/vision.h"
#include "models/text/llama.h"
#include "models/text/qwen3_5.h"
#include "models/vision/head_padding.h"
#include "models/vision/qwen_vit.h"

namespace tailrace {
namespace {

LlamaLayout qwen3_vl_layout(const Config& config, const UsualSizes& sizes, int head_dim) {
  const StandardDefaults defaults{.sizes = sizes, .max_positions = 128000, .head_dim = head_dim, .rope_base = 5e5};
  const bool attention_bias = config.flag("attention_bias", false);
  return {.settings = read_standard_settings(config, defaults),
          .biases = {.qkv = attention_bias, .attention_output = attention_bias},
          .head_norms = true,
          .body = "model.language_model."};
}

TowerSettings read_qwen3_settings(const Config& config) {
  TowerSettings settings;
  settings.patch_size = tower_extent(config, "patch_size", kMaxPatchSize, 16);
  settings.hidden_size = tower_extent(config, "hidden_size", kMaxTowerWidth, 1152);
  settings.intermediate_size = tower_extent(config, "intermediate_size", kMaxWidth, 4304);
  settings.activation = read_activation(config, "gelu_pytorch_tanh");
  read_qwen_blocks_and_heads(config, 27, settings);
  return settings;
}

VisionBlockSpec read_qwen3_block(const VisionReader& reader, const std::string& name) {
  const Extent& hidden_size = reader.settings().hidden_size;
  const Extent& intermediate_size = reader.settings().intermediate_size;
  VisionBlockSpec block;
  block.attention_norm = reader.norm(name + "norm1");
  block.qkv = reader.linear(name + "attn.qkv", {3 * hidden_size.size, "3 * " + hidden_size.formula}, hidden_size);
  block.attention_output = reader.linear(name + "attn.proj", hidden_size, hidden_size);
  block.mlp_norm = reader.norm(name + "norm2");
  block.up = reader.linear(name + "mlp.linear_fc1", intermediate_size, hidden_size);
  block.down = reader.linear(name + "mlp.linear_fc2", hidden_size, intermediate_size);
  return block;
}

TowerSpec read_qwen3_tower(const Config& config, const VisionReader& reader, const std::string& name) {
  TowerSpec tower = start_qwen_tower(config, reader, name, true);
  tower.mean = tower.deviation = {0.5F, 0.5F, 0.5F};
  const std::string key = "num_position_embeddings";
  const Extent entries = tower_extent(config, key, kMaxGridSide * kMaxGridSide, 2304);
  const auto side = static_cast<int>(std::lround(std::sqrt(entries.size)));
  if (side * side != entries.size) config.reject(key, "should be a square number");
  tower.grid.value().table_side = side;
  tower.positions = reader.tensor(name + "pos_embed.weight", {entries, reader.settings().hidden_size});
  for (int layer = 0; layer < reader.settings().layers; ++layer) {
    tower.blocks.push_back(read_qwen3_block(reader, concat(name, "blocks.", layer, ".")));
  }
  pad_heads(tower);
  return tower;
}

std::vector<std::int64_t> read_deepstack_blocks(const Config& config, bool has_deepstack, int depth,
                                                std::size_t decoder_layers) {
  const std::string key = "deepstack_visual_indexes";
  if (!has_deepstack) {
    if (!config.is_off(key)) config.reject(key, "this family has no DeepStack");
    return {};
  }
  std::vector<std::int64_t> blocks = config.has(key) ? config.sizes(key) : std::vector<std::int64_t>{8, 16, 24};
  for (std::size_t level = 0; level < blocks.size(); ++level) {
    if (level >= decoder_layers || blocks[level] >= depth || (level > 0 && blocks[level] <= blocks[level - 1])) {
      config.reject(key,
                    concat("should list at most ", decoder_layers, " of the tower's ", depth, " blocks, in order"));
    }
  }
  return blocks;
}

VisionSpec read_qwen3_vision(const DecoderSource& source, const DecoderSpec& decoder, bool has_deepstack) {
  const Config config = nested_config(source.config, "vision_config");
  const std::string name = "model.visual.";
  const VisionReader reader(source.tensors, read_qwen3_settings(config));
  const TowerSettings& settings = reader.settings();
  VisionSpec vision;
  vision.tower = read_qwen3_tower(config, reader, name);

  const int merge = vision.tower.shape.grid_side();
  const Extent features = settings.merged_width(merge);
  const auto read_merger = [&](const std::string& own, const Extent& normed) {
    ProjectorSpec merger;
    merger.merge = merge;
    merger.norm = {reader.tensor(own + "norm.weight", {normed}), reader.tensor(own + "norm.bias", {normed}),
                   settings.norm_epsilon};
    merger.hidden = reader.linear(own + "linear_fc1", features, features);
    merger.output = reader.linear(own + "linear_fc2", {decoder.shape.hidden_size, "text_config.hidden_size"}, features);
    return merger;
  };
  // This one norms each patch, and DeepStack's norm the patches once they are joined.
  vision.projector = read_merger(name + "merger.", settings.hidden_size);
  for (const std::int64_t block :
       read_deepstack_blocks(config, has_deepstack, settings.layers, decoder.layers.size())) {
    const std::string own = concat(name, "deepstack_merger_list.", vision.deepstack.size(), ".");
    vision.deepstack.push_back({static_cast<int>(block), read_merger(own, features)});
  }
  return vision;
}

ModelParts with_qwen3_images(ModelParts parts, const DecoderSource& source, bool language_model_only,
                             bool has_deepstack) {
  if (language_model_only) {
    source.tensors.ignore_containing("visual.");
  } else {
    parts.vision = read_qwen3_vision(source, parts.decoder, has_deepstack);
  }
  return parts;
}

ModelParts read_qwen3_vl_parts(const DecoderSource& source, bool language_model_only, LlamaLayout layout) {
  // transformers obeys the outer field, and may save a different one within.
  layout.settings.tied_embeddings = source.config.flag("tie_word_embeddings", layout.settings.tied_embeddings);
  const DecoderSource text{source.config.object("text_config"), source.tensors, ""};
  RopeSettings& rope = layout.settings.rope;
  rope.axes = read_interleaved_axes(text.config, rope.dimensions / 2, {24, 20, 20});
  return with_qwen3_images({.decoder = read_llama_layout(text, layout)}, source, language_model_only, true);
}

}  // namespace

ModelParts read_qwen3_vl(const DecoderSource& source, bool language_model_only) {
  const Config config = nested_config(source.config, "text_config");
  return read_qwen3_vl_parts(source, language_model_only,
                             qwen3_vl_layout(config, {151936, 4096, 22016, 32, 32, 32}, 128));
}

ModelParts read_qwen3_vl_moe(const DecoderSource& source, bool language_model_only) {
  const Config config = nested_config(source.config, "text_config");
  if (!config.flag("norm_topk_prob", true)) config.reject("norm_topk_prob", "this family's weights always sum to 1");
  ExpertsLayout experts = read_expert_counts(config, "num_experts", "moe_intermediate_size", {60, 4, 1408});
  experts.routing.renormalized = true;
  const LlamaLayout dense = qwen3_vl_layout(config, {151936, 2048, 5632, 24, 16, 16}, 0);
  return read_qwen3_vl_parts(source, language_model_only, with_qwen_experts(dense, config, experts));
}

ModelParts read_qwen3_5_parts(const DecoderSource& source, bool language_model_only, Qwen3_5Mlp mlp) {
  return with_qwen3_images(read_qwen3_5_decoder(source, mlp), source, language_model_only, false);
}

ModelParts read_qwen3_5(const DecoderSource& source, bool language_model_only) {
  return read_qwen3_5_parts(source, language_model_only, Qwen3_5Mlp::dense);
}

ModelParts read_qwen3_5_moe(const DecoderSource& source, bool language_model_only) {
  return read_qwen3_5_parts(source, language_model_only, Qwen3_5Mlp::experts);
}

}  // namespace tailrace
