// Gemma 3 with its images: SigLIP, whose patches are averaged in squares, and one linear layer.
#include <cmath>
#include <string>

#include "models/families.h"
#include "models/readers/vision.h"
#include "models/text/gemma.h"
#include "models/vision/head_padding.h"

namespace tailrace {
namespace {

constexpr TowerDefaults kSiglipTower{.hidden_size = 768,
                                     .intermediate_size = 3072,
                                     .layers = 12,
                                     .heads = 12,
                                     .tile_size = 224,
                                     .patch_size = 16,
                                     .activation = "gelu_pytorch_tanh"};

int read_gemma3_merge(const Config& config, int grid_side) {
  const std::string key = "mm_tokens_per_image";
  const int tokens = config.integer(key, 1, kMaxGridSide * kMaxGridSide, 256);
  const auto side = static_cast<int>(std::lround(std::sqrt(tokens)));
  if (side * side != tokens || grid_side % side != 0) {
    config.reject(key, concat("should be the square of a number that divides a tile's ", grid_side, " patches a side"));
  }
  return grid_side / side;
}

VisionSpec read_gemma3_vision(const DecoderSource& source, const Extent& decoder_hidden_size) {
  const Config config = nested_config(source.config, "vision_config");
  if (config.text("model_type", "siglip_vision_model") != "siglip_vision_model") {
    config.reject("model_type", R"(should be "siglip_vision_model")");
  }
  const VisionReader reader(source.tensors, read_tower_settings(config, kSiglipTower));
  const TowerSettings& settings = reader.settings();
  // The published names have no outer prefix and an inner one, and transformers has saved them in every other way.
  const std::string outer = source.tensors.has_module("model.vision_tower") ? "model." : "";
  std::string tower = outer + "vision_tower.";
  if (source.tensors.has_module(tower + "vision_model")) tower += "vision_model.";
  source.tensors.ignore_module(tower + "head");

  VisionSpec vision;
  vision.tower = reader.siglip_tower(tower);
  pad_heads(vision.tower);
  const std::string name = outer + "multi_modal_projector.";
  ProjectorSpec& projector = vision.projector;
  projector.merge = read_gemma3_merge(source.config, settings.grid_side.size);
  projector.norm = reader.norm(tower + "post_layernorm");
  NormSpec norm = reader.norm(name + "mm_soft_emb_norm", false);
  norm.weight = plus_one(norm.weight);
  projector.pooling = {norm};
  const StoredTensor stored =
      reader.tensor(name + "mm_input_projection_weight", {settings.hidden_size, decoder_hidden_size});
  StoredTensor weight = with_axes_reordered(stored, stored.shape, {1, 0});
  weight.shape = {decoder_hidden_size.size, settings.hidden_size.size};
  projector.output = dense_matrix(weight);
  return vision;
}

}  // namespace

ModelParts read_gemma3(const DecoderSource& source, bool language_model_only) {
  ModelParts parts{.decoder = read_gemma3_decoder(source)};
  if (language_model_only) {
    for (const char* part : {"vision_tower.", "multi_modal_projector."}) source.tensors.ignore_containing(part);
  } else {
    parts.vision = read_gemma3_vision(source, {parts.decoder.shape.hidden_size, "text_config.hidden_size"});
  }
  return parts;
}

}  // namespace tailrace
