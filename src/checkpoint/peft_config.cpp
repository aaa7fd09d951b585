#include "checkpoint/peft_config.h"

#include <algorithm>
#include <cctype>
#include <cmath>
#include <regex>
#include <string_view>
#include <utility>

#include "base/file.h"
#include "base/text.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/torch_file.h"

namespace tailrace {
namespace {

namespace fs = std::filesystem;

/// PEFT's, for both `r` and `lora_alpha`.
constexpr int kDefaultRankAndAlpha = 8;
constexpr int kMaxStatedRank = 1 << 24;
constexpr double kMaxAlpha = 1e9;
constexpr std::size_t kLongestPattern = 1024;

#ifdef __GLIBCXX__
/// Without backtracking, which some patterns would never finish.
constexpr auto kSyntax = std::regex::ECMAScript | std::regex_constants::__polynomial;
#else
constexpr auto kSyntax = std::regex::ECMAScript;
#endif

/// Fields that are read below, that the tensors speak for, or that matter only to training. PEFT keeps gaining
/// variants, so any other field must be switched off.
constexpr std::string_view kKnownFields =
    " alpha_pattern astra_config auto_mapping base_model_name_or_path bias corda_config ensure_weight_tying eva_config"
    " exclude_modules fan_in_fan_out inference_mode init_lora_weights layers_pattern layers_to_transform loftq_config"
    " lora_alpha lora_dropout lora_dtype lora_ga_config lorap_emb_lr lorap_lr_ratio megatron_core peft_type"
    " peft_version qalora_group_size r rank_pattern revision runtime_config target_modules task_type use_rslora"
    " velora_config ";

/// Those that leave the base model's weights as they are.
constexpr std::string_view kPlainInitialisations = " eva gaussian mica nora orthogonal ";

bool is_among(std::string_view words, const std::string& word) {
  return words.find(concat(' ', word, ' ')) != std::string_view::npos;
}

/// Whether `holds` is true, rather than false or a complaint about the field's type.
bool holds_as_typed(const auto& holds) {
  try {
    return holds();
  } catch (const CheckpointError&) {
    return false;
  }
}

bool is_switched_off(const Config& config, const std::string& key) {
  return holds_as_typed([&] { return !config.flag(key, false); }) ||
         holds_as_typed([&] { return config.texts(key).empty(); }) ||
         holds_as_typed([&] { return config.object(key).keys().empty(); });
}

void reject_other_methods(const Config& config) {
  if (config.text("peft_type") != "LORA") config.reject("peft_type", kAdaptersRun);
  if (config.text("bias", "none") != "none") config.reject("bias", kAdaptersRun);
  for (const std::string& key : config.keys()) {
    if (!is_among(kKnownFields, key) && !is_switched_off(config, key)) config.reject(key, kAdaptersRun);
  }
  const std::string start = "init_lora_weights";
  if (is_switched_off(config, start) || holds_as_typed([&] { return config.flag(start, true); })) return;
  if (is_among(kPlainInitialisations, ascii_lower(config.text(start)))) return;
  config.reject(start,
                "that changes the base model's weights too. Convert the adapter to plain LoRA with PEFT's "
                "path_initial_model_for_weight_conversion, or merge it into its base model");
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
  if (key.size() > kLongestPattern) patterns.reject(key, "its key is too long. List the modules one by one");
  const auto is_plain = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '_' || letter == '.';
  };
  if (std::ranges::all_of(key, is_plain)) return;
  // Each counted repeat is written out in full, and matching recurses through it.
  static const std::regex kLargeRepeat(R"([)}?*+]\{|\{[\d,]*\d\d)");
  if (std::regex_search(key, kLargeRepeat)) patterns.reject(key, "its key counts large repeats. Use * or + instead");
  try {
    expression = [compiled = std::regex(concat("(?:.*\\.)?(?:", key, ")"), kSyntax)](const std::string& module) {
      return std::regex_match(module, compiled);
    };
  } catch (const std::regex_error&) {
    patterns.reject(key, "its key should be a module's name, or a regular expression without Python's extensions");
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

PeftConfig::PeftConfig(const fs::path& folder) : config_(read_adapter_config(folder)) {
  reject_other_methods(config_);
  for (const auto& [name, patterns] :
       {std::pair{"rank_pattern", &rank_patterns_}, {"alpha_pattern", &alpha_patterns_}}) {
    const Config object = config_.object(name);
    // The first match wins. These come sorted, as PEFT saves them.
    for (const std::string& key : object.keys()) patterns->emplace_back(object, key);
  }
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
  return tensors;
}

}  // namespace tailrace
