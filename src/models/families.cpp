#include "models/families.h"

#include <algorithm>
#include <array>
#include <initializer_list>
#include <span>

#include "base/text.h"
#include "models/experts_reader.h"

namespace tailrace {
namespace {

template <DecoderSpec (*Read)(const DecoderSource&)>
ModelParts text_only(const DecoderSource& source, bool /*language_model_only*/) {
  return {.decoder = Read(source)};
}

template <LlamaLayout (*Layout)(const Config&)>
constexpr Family like_llama(std::string_view model_type, std::string_view architecture) {
  const auto read = [](const DecoderSource& source, bool /*language_model_only*/) {
    return ModelParts{.decoder = read_llama_layout(source, Layout(source.config))};
  };
  return {.name = model_type, .model_type = model_type, .architecture = architecture, .read = read, .layout = Layout};
}

constexpr Family kXComposer2{"xcomposer2", "internlmxcomposer2", "InternLMXComposer2ForCausalLM", read_xcomposer2, "",
                             true};
constexpr std::array kTextFamilies{
    like_llama<llama_layout>("llama", "LlamaForCausalLM"),
    like_llama<mistral_layout>("mistral", "MistralForCausalLM"),
    like_llama<mixtral_layout>("mixtral", "MixtralForCausalLM"),
    like_llama<qwen2_layout>("qwen2", "Qwen2ForCausalLM"),
    like_llama<qwen2_moe_layout>("qwen2_moe", "Qwen2MoeForCausalLM"),
    like_llama<qwen3_layout>("qwen3", "Qwen3ForCausalLM"),
    like_llama<qwen3_moe_layout>("qwen3_moe", "Qwen3MoeForCausalLM"),
    Family{"internlm2", "internlm2", "InternLM2ForCausalLM", text_only<read_internlm2>, "", true},
    like_llama<internlm3_layout>("internlm3", "InternLM3ForCausalLM"),
    Family{"glm4", "chatglm", "ChatGLMModel", text_only<read_glm4>, "", true},
};
constexpr std::array kVisionFamilies{
    kXComposer2,
    Family{"internvl2", "internvl_chat", "InternVLChatModel", read_internvl2, "llm_config", true},
    Family{"internvl", "internvl", "InternVLForConditionalGeneration", read_internvl, "text_config"},
    Family{"qwen2_vl", "qwen2_vl", "Qwen2VLForConditionalGeneration", read_qwen2_vl, "text_config"},
    Family{"qwen2_5_vl", "qwen2_5_vl", "Qwen2_5_VLForConditionalGeneration", read_qwen2_5_vl, "text_config"},
    Family{"smolvlm", "idefics3", "Idefics3ForConditionalGeneration", read_smolvlm, "text_config"},
};

const Family& find_among(std::initializer_list<std::span<const Family>> lists, const Config& config) {
  const std::string model_type = ascii_lower(config.text("model_type", ""));
  const std::vector<std::string> architectures = config.texts("architectures");
  const auto is_listed = [&](const Family& family) {
    return std::find(architectures.begin(), architectures.end(), family.architecture) != architectures.end();
  };
  std::vector<std::string> known;
  for (const std::span<const Family> families : lists) {
    for (const Family& family : families) {
      // XComposer's releases and their copies disagree on its `model_type`.
      const bool by_architecture = model_type.empty() || family.name == kXComposer2.name;
      if (model_type == family.model_type || (by_architecture && is_listed(family))) return family;
      known.push_back(concat(family.model_type, " (", family.architecture, ")"));
    }
  }
  config.reject(model_type.empty() && !architectures.empty() ? "architectures" : "model_type",
                concat("Tailrace runs these families: ", join(known)));
}

}  // namespace

const Family& find_family(const Config& config) { return find_among({kTextFamilies, kVisionFamilies}, config); }

const Family& find_text_family(const Config& config) { return find_among({kTextFamilies}, config); }

bool takes_images(const Family& family) {
  return std::ranges::find(kVisionFamilies, family.name, &Family::name) != kVisionFamilies.end();
}

const Family& confirm_family(const Family& claimed, const TensorSet& tensors) {
  // NOLINTNEXTLINE(bugprone-return-const-ref-from-parameter): every family is a static.
  return claimed.name == "internlm2" && has_partial_lora(tensors) ? kXComposer2 : claimed;
}

Config nested_config(const Config& config, const std::string& key) {
  if (!config.has(key)) config.reject(key, "should be an object");
  return config.object(key);
}

}  // namespace tailrace
