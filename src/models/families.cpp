#include "models/families.h"

#include <algorithm>
#include <array>

#include "base/text.h"

namespace tailrace {
namespace {

constexpr std::array kFamilies{
    Family{"llama", "llama", "LlamaForCausalLM", read_llama},
    Family{"qwen2", "qwen2", "Qwen2ForCausalLM", read_qwen2},
    Family{"internlm2", "internlm2", "InternLM2ForCausalLM", read_internlm2},
    Family{"glm4", "chatglm", "ChatGLMModel", read_glm4},
};

}  // namespace

const Family& find_family(const Config& config) {
  const std::string model_type = config.text("model_type", "");
  const std::vector<std::string> architectures = config.texts("architectures");
  std::vector<std::string> known;
  for (const Family& family : kFamilies) {
    const bool listed =
        std::find(architectures.begin(), architectures.end(), family.architecture) != architectures.end();
    if (model_type.empty() ? listed : model_type == family.model_type) return family;
    known.push_back(concat(family.model_type, " (", family.architecture, ")"));
  }
  config.reject(model_type.empty() && !architectures.empty() ? "architectures" : "model_type",
                concat("Tailrace runs these families: ", join(known)));
}

}  // namespace tailrace
