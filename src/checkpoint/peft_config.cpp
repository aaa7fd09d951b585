#include "checkpoint/peft_config.h"

#include <algorithm>
#include <cctype>
#include <cmath>
#include <sstream>
#include <string_view>
#include <utility>

#include "base/file.h"
#include "base/text.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/torch_file.h"
#include "checkpoint/word_list.h"
#include "checkpoint/wrappers.h"

namespace tailrace {
namespace {

namespace fs = std::filesystem;

/// PEFT's, for both `r` and `lora_alpha`.
constexpr int kDefaultRankAndAlpha = 8;
constexpr int kMaxStatedRank = 1 << 24;
constexpr double kMaxAlpha = 1e9;

/// The newest release whose fields the lists below hold.
constexpr std::pair kKnownRelease{0, 22};

/// PEFT's own fields that switch on other arithmetic.
constexpr std::string_view kOtherMethods =
    " alora_invocation_tokens arrow_config kasa_config layer_replication lora_bias target_parameters"
    " trainable_token_indices use_bdlora use_dora use_qalora ";

/// The rest of its own: those that are read, that the tensors speak for, or that matter only to training.
constexpr std::string_view kPlainFields =
    " alpha_pattern astra_config auto_mapping base_model_name_or_path bias corda_config ensure_weight_tying eva_config"
    " exclude_modules fan_in_fan_out inference_mode init_lora_weights layers_pattern layers_to_transform loftq_config"
    " lora_alpha lora_dropout lora_ga_config megatron_config megatron_core modules_to_save monteclora_config peft_type"
    " peft_version qalora_group_size r rank_pattern revision runtime_config target_modules task_type use_rslora"
    " velora_config ";

/// Those that leave the base model's weights as they are.
constexpr std::string_view kPlainInitialisations = " eva gaussian mica nora orthogonal ";

bool is_from_newer_peft(const Config& config) {
  std::istringstream version(config.is_text("peft_version") ? config.text("peft_version") : "");
  std::pair release{0, 0};
  char dot = 0;
  version >> release.first >> dot >> release.second;
  return release > kKnownRelease;
}

void reject_other_methods(const Config& config) {
  if (config.text("peft_type") != "LORA") config.reject("peft_type", kAdaptersRun);
  for (const std::string& key : config.keys()) {
    // A trainer's notes look like the fields of a later PEFT, but that names its variants in these two ways.
    const bool is_new_variant = (key.starts_with("use_") || key.ends_with("_config")) && !is_among(kPlainFields, key) &&
                                is_from_newer_peft(config);
    if ((is_among(kOtherMethods, key) || is_new_variant) && !config.is_off(key)) config.reject(key, kAdaptersRun);
  }
  if (!std::ranges::all_of(config.texts("modules_to_save"), is_trainers_head)) {
    config.reject("modules_to_save", kAdaptersRun);
  }
  const std::string start = "init_lora_weights";
  if (!config.is_text(start) || is_among(kPlainInitialisations, ascii_lower(config.text(start)))) return;
  config.reject(start,
                "that changes the base model's weights too. Convert the adapter to plain LoRA with PEFT's "
                "path_initial_model_for_weight_conversion, or merge it into its base model");
}

/// A trainer that saves the state dict itself leaves the adapter's name in.
std::string saved_name(const std::string& stored) {
  std::string name = unwrapped(stored);
  constexpr std::string_view kNamed = ".default.weight";
  if (name.ends_with(kNamed)) name.replace(name.size() - kNamed.size(), kNamed.size(), ".weight");
  return name;
}

bool is_present(const fs::path& path) {
  std::error_code error;
  return fs::exists(fs::symlink_status(path, error));
}

Config read_adapter_config(const fs::path& folder) {
  if (is_present(folder / "adapter_config.json")) return Config::read(folder / "adapter_config.json");
  throw CheckpointError(
      concat(folder.string(), " has no adapter_config.json. Give the folder that PEFT's save_pretrained wrote."));
}

}  // namespace

PeftConfig::Pattern::Pattern(const Config& patterns, std::string text) : key(std::move(text)) {
  const auto is_plain = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '_' || letter == '.';
  };
  if (std::ranges::all_of(key, is_plain)) return;
  try {
    expression = compile_pattern("(?:.*\\.)?", key);
  } catch (const InvalidArgumentError& advice) {
    patterns.reject(key, concat("its key ", advice.what()));
  }
}

bool PeftConfig::Pattern::matches(const std::string& module) const {
  if (expression) return expression(module);
  if (key.size() > module.size()) return false;
  const std::size_t start = module.size() - key.size();
  return (start == 0 || module[start - 1] == '.') &&
         std::ranges::equal(key, std::string_view(module).substr(start),
                            [](char wanted, char found) { return wanted == '.' || wanted == found; });
}

PeftConfig::PeftConfig(const fs::path& folder) : config_(read_adapter_config(folder)), targets_(config_) {
  reject_other_methods(config_);
  for (const auto& [name, patterns] :
       {std::pair{"rank_pattern", &rank_patterns_}, {"alpha_pattern", &alpha_patterns_}}) {
    const Config object = config_.object(name);
    // The first match wins.
    for (const std::string& key : config_.keys_as_written(name)) patterns->emplace_back(object, key);
  }
}

std::vector<std::string> PeftConfig::foreign_fields() const {
  std::vector<std::string> keys = config_.keys();
  std::erase_if(keys, [&](const std::string& key) { return config_.is_off(key) || is_among(kPlainFields, key); });
  return keys;
}

PeftConfig::Field PeftConfig::field_for(const std::string& module, const std::vector<Pattern>& patterns,
                                        const char* patterns_key, const char* default_key) const {
  const auto found = std::ranges::find_if(patterns, [&](const Pattern& pattern) { return pattern.matches(module); });
  return found == patterns.end() ? Field{config_, default_key} : Field{config_.object(patterns_key), found->key};
}

Extent PeftConfig::rank(const std::string& module) const {
  const auto [object, key] = field_for(module, rank_patterns_, "rank_pattern", "r");
  return {object.integer(key, 1, kMaxStatedRank, kDefaultRankAndAlpha), object.path_of(key)};
}

float PeftConfig::scale(const std::string& module) const {
  const auto [object, key] = field_for(module, alpha_patterns_, "alpha_pattern", "lora_alpha");
  const double alpha = object.number(key, -kMaxAlpha, kMaxAlpha, kDefaultRankAndAlpha);
  const double size = rank(module).size;
  return static_cast<float>(alpha / (config_.flag("use_rslora", false) ? std::sqrt(size) : size));
}

TensorSet read_adapter_tensors(const fs::path& folder) {
  TensorSet tensors(folder.string());
  if (const fs::path path = folder / "adapter_model.safetensors"; is_present(path)) {
    add_safetensors(std::make_shared<File>(path), tensors);
  } else if (const fs::path older = folder / "adapter_model.bin"; is_present(older)) {
    add_torch_file(std::make_shared<File>(older), tensors);
  } else {
    throw CheckpointError(concat(folder.string(), " has neither adapter_model.safetensors nor adapter_model.bin. ",
                                 "Download the whole adapter."));
  }
  tensors.rename(saved_name);
  return tensors;
}

}  // namespace tailrace
