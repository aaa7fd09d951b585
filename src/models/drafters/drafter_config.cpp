#include "models/drafters/drafter_config.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "base/text.h"

namespace tailrace {

DrafterConfig::DrafterConfig(Config top)
    : top_(std::move(top)),
      layer_(top_.has("transformer_layer_config") ? top_.object("transformer_layer_config") : top_),
      places_{top_.object("dflash_config"), top_.object("eagle_config"), top_, layer_},
      names_(ascii_lower(concat(join(top_.texts("architectures")), ' ', top_.text("model_type", ""), ' ',
                                top_.text("speculators_model_type", "")))) {}

const Config& DrafterConfig::holder(const std::string& key) const {
  const auto found = std::ranges::find_if(places_, [&](const Config& place) { return place.has(key); });
  return found != places_.end() ? *found : top_;
}

void DrafterConfig::reject_other_arithmetic() const {
  const auto is_other_than = [&](const char* key, double neutral) {
    constexpr double kLargest = std::numeric_limits<double>::max();
    return has(key) && holder(key).number(key, -kLargest, kLargest) != neutral;
  };
  for (const char* key : {"input_embedding_scale", "attention_value_scale", "logit_scale", "output_multiplier"}) {
    if (is_other_than(key, 1)) reject(key, "Tailrace runs drafters without such a factor, so it should be 1");
  }
  for (const char* key : {"final_logit_softcapping", "attn_logit_softcapping"}) {
    if (is_other_than(key, 0)) reject(key, "Tailrace runs drafters without soft-capping");
  }
  for (const char* key : {"attention_sink_bias", "add_swa_attention_sink_bias"}) {
    if (flag(key)) reject(key, "Tailrace runs drafters without attention sinks");
  }
  for (const char* key : {"kv_lora_rank", "attention_chunk_size"}) {
    if (has(key)) reject(key, "Tailrace runs drafters with full or sliding grouped-query attention only");
  }
  if (is_other_than("parallel_draft_step", 1)) reject("parallel_draft_step", "Tailrace runs EAGLE a token at a time");
  // Its tensors can look like Qwen3's, but its norms and embeddings are scaled.
  if (layer_.text("model_type", "").starts_with("gemma")) {
    layer_.reject("model_type", "Tailrace runs drafters with Llama's or Qwen3's layers");
  }
}

}  // namespace tailrace
