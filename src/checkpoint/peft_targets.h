#pragma once

#include <cstdint>
#include <functional>
#include <set>
#include <string>
#include <vector>

#include "checkpoint/config.h"

namespace tailrace {

using ModuleTest = std::function<bool(const std::string& module)>;

/// Whether a module's whole name matches `prefix`, then the regular expression `pattern`. Throws InvalidArgumentError,
/// whose message is advice, for a pattern that is too costly or in a syntax of Python's own.
ModuleTest compile_pattern(const std::string& prefix, const std::string& pattern);

/// The modules that an adapter_config.json adapts. PEFT drops the tensors of any other.
class PeftTargets {
 public:
  explicit PeftTargets(const Config& config);

  /// `module` is PEFT's name for it, such as "model.layers.0.mlp.up_proj".
  bool includes(const std::string& module) const;

 private:
  /// Whole last parts of names, or else an expression.
  struct Selection {
    std::set<std::string> endings;
    ModuleTest expression;

    bool matches(const std::string& module) const;
  };

  Selection targets_;
  Selection exclusions_;
  /// Empty for all.
  std::vector<std::int64_t> layers_;
};

}  // namespace tailrace
