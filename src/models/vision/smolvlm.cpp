// The layout of Idefics3: SigLIP, one linear layer, and Llama.
#include "models/families.h"
#include "models/readers/vision.h"
#include "models/text/llama.h"
#include "models/vision/head_padding.h"

namespace tailrace {
namespace {

constexpr const char* kSmolVlmPrefix = "model.vision_model.";
constexpr const char* kConnector = "model.connector.";
constexpr TowerDefaults kSmolVlmTower{.hidden_size = 1152,
                                      .intermediate_size = 3072,
                                      .layers = 12,
                                      .heads = 16,
                                      .tile_size = 224,
                                      .patch_size = 32,
                                      .activation = "gelu_pytorch_tanh"};

DecoderSpec read_smolvlm_decoder(const DecoderSource& whole) {
  const DecoderSource source{nested_config(whole.config, "text_config"), whole.tensors, ""};
  if (source.config.text("model_type", "llama") != "llama") {
    source.config.reject("model_type", "Tailrace runs this family with \"llama\" only");
  }
  LlamaLayout layout = llama_layout(source.config);
  layout.settings.tied_embeddings |= whole.config.flag("tie_word_embeddings", false);
  layout.body = "model.text_model.";
  return read_llama_layout(source, layout);
}

VisionSpec read_smolvlm_vision(const DecoderSource& source, const Extent& decoder_hidden_size) {
  const Config& config = source.config;
  const VisionReader reader(source.tensors, read_tower_settings(nested_config(config, "vision_config"), kSmolVlmTower));
  const TowerSettings& settings = reader.settings();
  VisionSpec vision;
  vision.tower = reader.siglip_tower(kSmolVlmPrefix);
  pad_heads(vision.tower);

  ProjectorSpec& projector = vision.projector;
  projector.merge = config.integer("scale_factor", 1, kMaxMerge, 2);
  if (settings.grid_side.size % projector.merge != 0) {
    config.reject("scale_factor", concat("should divide a tile's ", settings.grid_side.size, " patches a side"));
  }
  projector.norm = reader.norm(concat(kSmolVlmPrefix, "post_layernorm"));
  projector.output = reader.linear(concat(kConnector, "modality_projection.proj"), decoder_hidden_size,
                                   settings.merged_width(projector.merge), false);
  return vision;
}

}  // namespace

ModelParts read_smolvlm(const DecoderSource& source, bool language_model_only) {
  ModelParts parts{.decoder = read_smolvlm_decoder(source)};
  if (language_model_only) {
    for (const char* part : {kSmolVlmPrefix, kConnector}) source.tensors.ignore_containing(part);
  } else {
    parts.vision = read_smolvlm_vision(source, {parts.decoder.shape.hidden_size, "text_config.hidden_size"});
  }
  return parts;
}

}  // namespace tailrace
