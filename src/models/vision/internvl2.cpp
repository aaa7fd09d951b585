// InternVL 2 to 3.5 as its authors lay it out.
#include <algorithm>

#include "models/families.h"
#include "models/vision/intern_vit.h"

namespace tailrace {
namespace {

constexpr TowerDefaults kInternVl2Tower{.hidden_size = 3200,
                                        .intermediate_size = 12800,
                                        .layers = 48,
                                        .heads = 25,
                                        .tile_size = 224,
                                        .patch_size = 14,
                                        .activation = "gelu"};

VisionBlockSpec read_internvl2_block(const VisionReader& reader, const Config& config, int layer) {
  const bool layer_norm = has_layer_norms(config, "rms_norm");
  const std::string name = concat("vision_model.encoder.layers.", layer, ".");
  const Extent& hidden_size = reader.settings().hidden_size;
  VisionBlockSpec block = reader.start_block(name, reader.norm(name + "norm2", layer_norm));
  block.attention_norm = reader.norm(name + "norm1", layer_norm);
  block.qkv = reader.linear(name + "attn.qkv", {3 * hidden_size.size, "3 * " + hidden_size.formula}, hidden_size,
                            config.flag("qkv_bias", false));
  if (config.flag("qk_normalization", true)) {
    block.query_norm = reader.norm(name + "attn.q_norm", false);
    block.key_norm = reader.norm(name + "attn.k_norm", false);
  }
  block.attention_output = reader.linear(name + "attn.proj", hidden_size, hidden_size);
  block.attention_scale = reader.tensor(name + "ls1", {hidden_size});
  block.mlp_scale = reader.tensor(name + "ls2", {hidden_size});
  return block;
}

TowerSpec read_tower(const VisionReader& reader, const Config& config) {
  const std::string name = "vision_model.embeddings.";
  TowerSpec tower =
      start_intern_vit(reader, {name + "patch_embedding", name + "class_embedding", name + "position_embedding"});
  if (config.integer("force_image_size", 1, kMaxTileSize, tower.shape.tile_size) != tower.shape.tile_size) {
    config.reject("force_image_size", concat("the tower's positions are for ", tower.shape.tile_size,
                                             " pixels, and Tailrace does not resize them"));
  }
  for (int layer = 0; layer < reader.settings().layers; ++layer) {
    tower.blocks.push_back(read_internvl2_block(reader, config.object("vision_config"), layer));
  }
  keep_selected_blocks(config, "select_layer", tower);
  return tower;
}

ProjectorSpec read_projector(const VisionReader& reader, const Config& config, const Extent& decoder_hidden_size) {
  ProjectorSpec projector = read_intern_projector(reader, config, {"mlp1.0", "mlp1.1", "mlp1.3"}, decoder_hidden_size);
  const std::string version = config.text("ps_version", "v1");
  if (version != "v1" && version != "v2") config.reject("ps_version", "should be \"v1\" or \"v2\"");
  projector.transposed = version == "v1";
  return projector;
}

TilingSettings read_tiling(const Config& config) {
  if (!config.flag("dynamic_image_size", false)) return {1, 1, false};
  const int least = config.integer("min_dynamic_patch", 1, kMaxCount, 1);
  return {least, config.integer("max_dynamic_patch", least, kMaxCount, std::max(least, 6)),
          config.flag("use_thumbnail", false)};
}

}  // namespace

ModelParts read_internvl2(const DecoderSource& source, bool language_model_only) {
  const Config& config = source.config;
  const Config decoder_config = nested_config(config, "llm_config");
  for (const char* key : {"use_llm_lora", "use_backbone_lora"}) {
    if (config.is_off(key) || config.integer(key, 0, kMaxWidth) == 0) continue;
    config.reject(key, "Tailrace runs InternVL with its LoRA merged. Merge it with the authors' tools/merge_lora.py");
  }
  const Family& family = find_text_family(decoder_config);
  ModelParts parts{.decoder = family.read({decoder_config, source.tensors, "language_model."}, true).decoder,
                   .variant = std::string(family.name)};
  if (language_model_only) {
    for (const char* part : {"vision_model.", "mlp1."}) source.tensors.ignore_containing(part);
    return parts;
  }
  const VisionReader reader(source.tensors,
                            read_tower_settings(nested_config(config, "vision_config"), kInternVl2Tower));
  parts.vision = {
      .tower = read_tower(reader, config),
      .projector = read_projector(reader, config, {parts.decoder.shape.hidden_size, "llm_config.hidden_size"}),
      .tiling = read_tiling(config)};
  return parts;
}

}  // namespace tailrace
