#include "checkpoint/peft_targets.h"

#include <algorithm>
#include <limits>
#include <regex>

#include "base/text.h"
#include "checkpoint/wrappers.h"

namespace tailrace {
namespace {

constexpr std::size_t kLongestPattern = 1024;

#ifdef __GLIBCXX__
/// Without backtracking, which some patterns would never finish.
constexpr auto kSyntax = std::regex::ECMAScript | std::regex_constants::__polynomial;
#else
constexpr auto kSyntax = std::regex::ECMAScript;
#endif

std::set<std::string> read_endings(const Config& config, const std::string& key) {
  std::set<std::string> endings;
  if (config.is_text(key)) return endings;
  for (const std::string& name : config.texts(key)) endings.insert(unwrapped(name));
  return endings;
}

/// Empty for one that we cannot match. PEFT saves tensors for exactly the modules that matched, so those then decide.
ModuleTest read_expression(const Config& config, const std::string& key) {
  if (!config.is_text(key) || config.is_off(key) || ascii_lower(config.text(key)) == "all-linear") return {};
  try {
    return compile_pattern("", config.text(key));
  } catch (const InvalidArgumentError&) {
    return {};
  }
}

}  // namespace

ModuleTest compile_pattern(const std::string& prefix, const std::string& pattern) {
  if (pattern.size() > kLongestPattern) throw InvalidArgumentError("is too long. List the modules one by one");
  // Each counted repeat is written out in full, and matching recurses through it.
  static const std::regex kLargeRepeat(R"([)}?*+]\{|\{[\d,]*\d\d)");
  if (std::regex_search(pattern, kLargeRepeat)) throw InvalidArgumentError("counts large repeats. Use * or + instead");
  // A look-ahead is matched afresh at each place, so several may multiply. The escapes mean other things here.
  static const std::regex kForeign(R"(\(\?[=!][\s\S]*\(\?[=!]|\\[AZ])");
  constexpr const char* kAdvice = "should be a module's name, or a regular expression without Python's extensions";
  if (std::regex_search(pattern, kForeign)) throw InvalidArgumentError(kAdvice);
  try {
    return [compiled = std::regex(concat(prefix, "(?:", pattern, ")"), kSyntax)](const std::string& module) {
      return std::regex_match(module, compiled);
    };
  } catch (const std::regex_error&) {
    throw InvalidArgumentError(kAdvice);
  }
}

bool PeftTargets::Selection::matches(const std::string& module) const {
  if (expression) return expression(module);
  for (std::size_t start = 0; !endings.contains(module.substr(start)); ++start) {
    start = module.find('.', start);
    if (start == std::string::npos) return false;
  }
  return true;
}

PeftTargets::PeftTargets(const Config& config)
    : targets_{read_endings(config, "target_modules"), read_expression(config, "target_modules")},
      exclusions_{read_endings(config, "exclude_modules"), read_expression(config, "exclude_modules")} {
  const std::string key = "layers_to_transform";
  if (config.is_off(key)) return;
  layers_ = config.is_list(key) ? config.sizes(key)
                                : std::vector<std::int64_t>{config.integer(key, 0, std::numeric_limits<int>::max())};
}

bool PeftTargets::includes(const std::string& module) const {
  if (exclusions_.matches(module)) return false;
  if (targets_.expression) return targets_.expression(module);
  // A module that is listed by its whole name counts in any layer.
  if (targets_.endings.contains(module)) return true;
  if (!targets_.endings.empty() && !targets_.matches(module)) return false;
  return layers_.empty() || std::ranges::any_of(layers_, [&](std::int64_t layer) {
           return module.find(concat(".", layer, ".")) != std::string::npos;
         });
}

}  // namespace tailrace
