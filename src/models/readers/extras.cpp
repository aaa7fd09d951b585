#include "models/readers/extras.h"

#include <algorithm>
#include <set>

#include "base/text.h"
#include "checkpoint/wrappers.h"

namespace tailrace {

void reject_other_attention(const Config& config, bool reads_layer_configs) {
  if (!config.flag("is_causal", true)) {
    config.reject("is_causal", "Tailrace generates only with causal attention. To embed with it, set task='embed'");
  }
  const Config layers = config.object("per_layer_config");
  for (const std::string& layer : layers.keys()) {
    if (!reads_layer_configs && !layers.is_off(layer))
      layers.reject(layer, "Tailrace runs every layer with the same settings");
  }
  for (const char* key : {"attention_chunk_size", "kv_sharing_modes"}) {
    if (!config.is_off(key)) config.reject(key, "Tailrace runs neither chunked attention nor a shared KV cache");
  }
}

void reject_other_files(const Config& config, const TensorSet& tensors) {
  if (!config.is_off("configuration_files")) {
    config.reject("configuration_files", "Tailrace reads config.json only. Save the newest of these under that name");
  }
  const std::string named = config.text("transformers_weights", "");
  if (named.empty() || named == "model.safetensors.index.json") return;
  const auto is_in_named = [&](const StoredTensor& tensor) { return tensor.source->name().ends_with("/" + named); };
  if (std::ranges::all_of(tensors.all(), is_in_named)) return;
  config.reject("transformers_weights",
                "the folder has other weights under the usual names. Move those away, or remove this field");
}

std::vector<std::string> ignore_extras(const std::filesystem::path& folder, TensorSet& tensors, bool has_own_code) {
  // Tables that the model's own code computes again, and TransformerEngine's record of its training.
  for (const char* ending : {"inv_freq", ".cos_cached", ".sin_cached", ".position_ids", "._extra_state"}) {
    tensors.ignore_ending_with(ending);
  }
  // Other engines round attention's inputs and the KV cache by these.
  for (const char* ending : {".q_scale", ".k_scale", ".v_scale", ".kv_scale", ".prob_scale", ".q_zero_point",
                             ".k_zero_point", ".v_zero_point", ".k_proj.output_scale", ".v_proj.output_scale"}) {
    tensors.ignore_ending_with(ending);
  }
  // A module beside the model is never called, whereas a stray tensor inside it means that the config is wrong. So
  // does one of a tied head, which need not have been taken.
  std::set<std::string> modules = tensors.untouched_modules();
  std::erase_if(modules, [&](const std::string& module) {
    return has_own_code ? !is_trainers_head(module) : module == "lm_head";
  });
  for (const std::string& module : modules) tensors.ignore_module(module);

  std::vector<std::string> notices;
  if (!modules.empty()) {
    constexpr std::size_t kLongestList = 200;
    notices.push_back(concat("These modules of the checkpoint are no part of the language model, and are left out: ",
                             join(modules).substr(0, kLongestList), "."));
  }
  if (std::error_code ignored; std::filesystem::exists(folder / "adapter_config.json", ignored)) {
    notices.emplace_back("The model's folder also holds an adapter, which applies only if `adapters` lists it.");
  }
  return notices;
}

}  // namespace tailrace
