#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "checkpoint/config.h"
#include "checkpoint/peft_targets.h"
#include "checkpoint/tensor_set.h"

namespace tailrace {

/// Ends a refusal, without its full stop.
inline constexpr const char* kAdaptersRun =
    "Tailrace runs plain LoRA and rsLoRA on the decoder's attention and MLP linears. Merge any other adapter into its "
    "base model with PEFT's merge_and_unload";

/// Longer names would make patterns slow to match.
inline constexpr std::size_t kLongestModuleName = 256;

/// What an adapter_config.json says of each module.
class PeftConfig {
 public:
  /// Throws CheckpointError unless the folder holds a LoRA adapter that we run.
  explicit PeftConfig(const std::filesystem::path& folder);

  /// Those that are not PEFT's, and which it drops with a warning.
  std::vector<std::string> foreign_fields() const;

  // `module` is PEFT's name for it, such as "model.layers.0.mlp.up_proj".

  bool adapts(const std::string& module) const { return targets_.includes(module); }
  Extent rank(const std::string& module) const;
  float scale(const std::string& module) const;

 private:
  /// A key of `rank_pattern` or `alpha_pattern`: a regular expression for whole last parts of a module's name.
  struct Pattern {
    Pattern(const Config& patterns, std::string text);
    bool matches(const std::string& module) const;

    std::string key;
    /// Empty for a plain name. Some adapters list every module, and would be slow to start otherwise.
    ModuleTest expression;
  };

  /// The object and the key of the value that a module takes.
  struct Field {
    Config object;
    std::string key;
  };

  Field field_for(const std::string& module, const std::vector<Pattern>& patterns, const char* patterns_key,
                  const char* default_key) const;

  Config config_;
  PeftTargets targets_;
  std::vector<Pattern> rank_patterns_;
  std::vector<Pattern> alpha_patterns_;
};

/// The headers of an adapter folder's weights.
TensorSet read_adapter_tensors(const std::filesystem::path& folder);

}  // namespace tailrace
