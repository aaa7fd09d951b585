// Ministral 3, alone or as the decoder of Mistral 3.
#include "models/families.h"
#include "models/readers/standard_config.h"
#include "models/vision/pixtral.h"

namespace tailrace {
namespace {

QueryGrowth read_query_growth(const Config& scaling, const RopeSettings& rope) {
  const std::string key = "llama_4_scaling_beta";
  const double rate = scaling.has(key) ? scaling.number(key, 0, kMaxRopeFactor) : 0;
  if (rate == 0) return {};
  return {static_cast<float>(rate), rope.original_length > 0
                                        ? rope.original_length
                                        : scaling.integer("original_max_position_embeddings", 1, kMaxContext)};
}

}  // namespace

LlamaLayout ministral3_layout(const Config& config) {
  // Without these, transformers would assume a YaRN of its own.
  if (rope_scaling_of(config).keys().empty()) config.reject("rope_parameters", "should be an object");
  DecoderSettings settings = read_standard_settings(config, {.sizes = {131072, 4096, 14336, 34, 32, 8},
                                                             .max_positions = 262144,
                                                             .head_dim = 128,
                                                             .norm_epsilon = 1e-5,
                                                             .window_rule = WindowRule::all_layers});
  settings.query_growth = read_query_growth(rope_scaling_of(config), settings.rope);
  return {.settings = settings};
}

ModelParts read_mistral3(const DecoderSource& source, bool language_model_only) {
  const Config config = nested_config(source.config, "text_config");
  const std::string type = config.text("model_type", "mistral");
  if (type != "mistral" && type != "ministral3") config.reject("model_type", R"(should be "mistral" or "ministral3")");
  const LlamaLayout layout = type == "mistral" ? mistral_layout(config) : ministral3_layout(config);
  ModelParts parts{.decoder = read_llava_decoder(source, layout), .variant = type};
  if (language_model_only) {
    for (const char* part : {"vision_tower.", "multi_modal_projector."}) source.tensors.ignore_containing(part);
  } else {
    parts.vision = read_pixtral(source, parts.decoder);
  }
  return parts;
}

}  // namespace tailrace
