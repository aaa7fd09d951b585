// Ministral 3, alone or as the decoder of Mistral 3.
#include "models/families.h"
#include "models/readers/standard_config.h"
#include "models/vision/pixtral.h"

namespace tailrace {
namespace {

constexpr const char* kQueryGrowth = "llama_4_scaling_beta";

LlamaLayout ministral3_layout(const Config& config) {
  // Without these, transformers would assume a YaRN of its own.
  if (rope_scaling_of(config).keys().empty()) config.reject("rope_parameters", "should be an object");
  return {.settings = read_standard_settings(config, {.sizes = {131072, 4096, 14336, 34, 32, 8},
                                                      .max_positions = 262144,
                                                      .head_dim = 128,
                                                      .norm_epsilon = 1e-5,
                                                      .window_rule = WindowRule::all_layers})};
}

/// Queries are multiplied by 1 + beta * ln(1 + floor(position / original length)), which is 1 within that length.
std::optional<ContextCap> read_query_growth(const Config& config, const RopeSettings& rope) {
  const Config scaling = rope_scaling_of(config);
  if (!scaling.has(kQueryGrowth) || scaling.number(kQueryGrowth, 0, kMaxRopeFactor) == 0) return {};
  return ContextCap{rope.original_length > 0 ? rope.original_length
                                             : scaling.integer("original_max_position_embeddings", 1, kMaxContext),
                    "queries take a scale from `llama_4_scaling_beta`"};
}

}  // namespace

ModelParts read_ministral3(const DecoderSource& source) {
  const LlamaLayout layout = ministral3_layout(source.config);
  return {.decoder = read_llama_layout(source, layout), .cap = read_query_growth(source.config, layout.settings.rope)};
}

ModelParts read_mistral3(const DecoderSource& source, bool language_model_only) {
  const Config config = nested_config(source.config, "text_config");
  const std::string type = config.text("model_type", "mistral");
  if (type != "mistral" && type != "ministral3") config.reject("model_type", R"(should be "mistral" or "ministral3")");
  const LlamaLayout layout = type == "mistral" ? mistral_layout(config) : ministral3_layout(config);
  ModelParts parts{.decoder = read_llava_decoder(source, layout),
                   .variant = type,
                   .cap = read_query_growth(config, layout.settings.rope)};
  if (language_model_only) {
    for (const char* part : {"vision_tower.", "multi_modal_projector."}) source.tensors.ignore_containing(part);
  } else {
    parts.vision = read_pixtral(source, parts.decoder);
  }
  return parts;
}

}  // namespace tailrace
