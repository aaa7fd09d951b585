// InternVL as transformers lays it out: the `-hf` releases of 3 and 3.5.
#include <string>
#include <utility>

#include "models/families.h"
#include "models/text/llama.h"
#include "models/vision/intern_vit.h"

namespace tailrace {
namespace {

constexpr TowerDefaults kDefaults{.hidden_size = 1024,
                                  .intermediate_size = 4096,
                                  .layers = 24,
                                  .heads = 16,
                                  .tile_size = 448,
                                  .patch_size = 14,
                                  .activation = "gelu"};

void reject_other_variants(const Config& config, const Config& tower) {
  for (const char* key : {"use_mean_pooling", "use_absolute_position_embeddings"}) {
    if (!tower.flag(key, true)) tower.reject(key, "Tailrace runs this tower with true only");
  }
  for (const auto& [key, only] :
       {std::pair{"projector_hidden_act", "gelu"}, {"vision_feature_select_strategy", "default"}}) {
    if (config.text(key, only) != only)
      config.reject(key, concat("Tailrace runs this family with \"", only, "\" only"));
  }
}

VisionBlockSpec read_block(const VisionReader& reader, const Config& config, const std::string& name) {
  const bool layer_norm = has_layer_norms(config, "layer_norm");
  const Extent& hidden_size = reader.settings().hidden_size;
  const auto heads = [&](const char* part) {
    return reader.linear(concat(name, "attention.", part, "_proj"), hidden_size, hidden_size,
                         config.flag("attention_bias", false));
  };
  VisionBlockSpec block = reader.start_block(name, reader.norm(name + "layernorm_after", layer_norm));
  block.attention_norm = reader.norm(name + "layernorm_before", layer_norm);
  block.qkv = stacked({heads("q"), heads("k"), heads("v")});
  if (config.flag("use_qk_norm", false)) {
    // These two ignore `layer_norm_eps`.
    block.query_norm = {reader.tensor(name + "attention.q_norm.weight", {hidden_size}), {}, 1e-6F};
    block.key_norm = {reader.tensor(name + "attention.k_norm.weight", {hidden_size}), {}, 1e-6F};
  }
  block.attention_output = reader.linear(name + "attention.projection_layer", hidden_size, hidden_size);
  block.attention_scale = reader.tensor(name + "lambda_1", {hidden_size});
  block.mlp_scale = reader.tensor(name + "lambda_2", {hidden_size});
  return block;
}

VisionSpec read_vision(const DecoderSource& source, const Extent& decoder_hidden_size) {
  const Config& config = source.config;
  const Config tower_config = nested_config(config, "vision_config");
  reject_other_variants(config, tower_config);
  const VisionReader reader(source.tensors, read_tower_settings(tower_config, kDefaults));
  const std::string outer = source.tensors.contains("model.vision_tower.embeddings.cls_token") ? "model." : "";
  const std::string embeddings = outer + "vision_tower.embeddings.";
  const std::string projector = outer + "multi_modal_projector.";
  // Only training masks patches.
  source.tensors.ignore_ending_with(embeddings + "mask_token");

  VisionSpec vision;
  vision.tower = start_intern_vit(reader, {embeddings + "patch_embeddings.projection", embeddings + "cls_token",
                                           embeddings + "position_embeddings"});
  for (int layer = 0; layer < reader.settings().layers; ++layer) {
    vision.tower.blocks.push_back(
        read_block(reader, tower_config, concat(outer, "vision_tower.encoder.layer.", layer, ".")));
  }
  keep_selected_blocks(config, "vision_feature_layer", vision.tower);
  vision.projector = read_intern_projector(
      reader, config, {projector + "layer_norm", projector + "linear_1", projector + "linear_2"}, decoder_hidden_size);
  return vision;
}

}  // namespace

ModelParts read_internvl(const DecoderSource& source, bool language_model_only) {
  const Config decoder_config = nested_config(source.config, "text_config");
  const Family& family = find_text_family(decoder_config);
  if (family.layout == nullptr) {
    decoder_config.reject("model_type", "in transformers' layout the decoder should have Llama's names, as Qwen's do");
  }
  ModelParts parts{.decoder = read_llava_decoder(source, family.layout(decoder_config)),
                   .variant = std::string(family.name)};
  if (language_model_only) {
    for (const char* part : {"vision_tower.", "multi_modal_projector."}) source.tensors.ignore_containing(part);
  } else {
    parts.vision = read_vision(source, {parts.decoder.shape.hidden_size, "text_config.hidden_size"});
  }
  return parts;
}

}  // namespace tailrace
