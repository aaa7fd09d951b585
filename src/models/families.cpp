#include "models/families.h"

#include <algorithm>
#include <array>

#include "base/text.h"
#include "models/missing_families.h"
#include "models/pooling/bert.h"

namespace tailrace {
namespace {

template <DecoderSpec (*Read)(const DecoderSource&)>
ModelParts text_only(const DecoderSource& source, bool /*language_model_only*/) {
  return {.decoder = Read(source)};
}

template <ModelParts (*Read)(const DecoderSource&)>
ModelParts with_own_parts(const DecoderSource& source, bool /*language_model_only*/) {
  return Read(source);
}

template <LlamaLayout (*Layout)(const Config&)>
constexpr Family like_llama(std::string_view model_type, std::string_view architecture) {
  const auto read = [](const DecoderSource& source, bool /*language_model_only*/) {
    return ModelParts{.decoder = read_llama_layout(source, Layout(source.config))};
  };
  return {.name = model_type, .model_type = model_type, .architecture = architecture, .read = read, .layout = Layout};
}

#define LLAMA_FAMILY(model_type, architecture) like_llama<model_type##_layout>(#model_type, architecture),
#define TEXT_FAMILY(name, ...) Family{#name, __VA_ARGS__, text_only<read_##name>, "", true},
#define HYBRID_FAMILY(type, architecture) Family{#type, #type, architecture, with_own_parts<read_##type>},
#define VISION_FAMILY(name, model_type, architecture, ...) \
  Family{#name, model_type, architecture, read_##name, __VA_ARGS__, nullptr, true},
constexpr std::array kFamilies{
#include "models/families.def"
};
constexpr std::string_view kXComposer2 = "xcomposer2";

const Family& find_named(const Config& config, bool allows_images) {
  const std::string model_type = ascii_lower(config.text("model_type", ""));
  const std::vector<std::string> architectures = config.texts("architectures");
  std::vector<std::string> known;
  for (const Family& family : kFamilies) {
    if (family.takes_images && !allows_images) continue;
    // XComposer's releases and their copies disagree on its `model_type`.
    const bool by_architecture = model_type.empty() || family.name == kXComposer2;
    const bool is_listed = std::ranges::find(architectures, family.architecture) != architectures.end();
    if (model_type == family.model_type || (by_architecture && is_listed)) return family;
    known.push_back(concat(family.model_type, " (", family.architecture, ")"));
  }
  if (is_text_encoder(config)) {
    config.reject("model_type", "that is an encoder, which embeds or scores texts and cannot generate any");
  }
  reject_missing_family(config, model_type);
  config.reject(model_type.empty() && !architectures.empty() ? "architectures" : "model_type",
                concat("Tailrace runs these families: ", join(known), ", and the encoders ", kEncoderNames));
}

}  // namespace

const Family& find_family(const Config& config) { return find_named(config, true); }

const Family& find_text_family(const Config& config) {
  const Family& family = find_named(config, false);
  // InternVL's releases over these have chat formats of their own, which we lack.
  if (family.name == "gpt_oss" || family.name == "phi3") {
    config.reject("model_type", "Tailrace runs that decoder alone, and not within this vision model");
  }
  return family;
}

const Family& confirm_family(const Family& claimed, const TensorSet& tensors) {
  const bool is_xcomposer = claimed.name == "internlm2" && has_partial_lora(tensors);
  return *std::ranges::find(kFamilies, is_xcomposer ? kXComposer2 : claimed.name, &Family::name);
}

Config nested_config(const Config& config, const std::string& key) {
  if (!config.has(key)) config.reject(key, "should be an object");
  return config.object(key);
}

}  // namespace tailrace
