#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/config.h"

namespace tailrace {

/// A drafter's config.json. Trainers agree on most fields' names, but not on where they nest.
class DrafterConfig {
 public:
  explicit DrafterConfig(Config top);

  const Config& top() const { return top_; }
  /// The object with Llama's fields.
  const Config& layer() const { return layer_; }
  /// Whether it is in the format of vLLM's speculators library.
  bool is_speculators() const { return top_.has("speculators_model_type"); }
  /// Whether its architecture or type contains `word`, in any case.
  bool is_named(std::string_view word) const { return names_.find(word) != std::string::npos; }

  /// The object that has this field, or else the top one.
  const Config& holder(const std::string& key) const;
  bool has(const std::string& key) const { return holder(key).has(key); }
  bool flag(const std::string& key, bool fallback = false) const { return holder(key).flag(key, fallback); }
  int integer(const std::string& key, int least, int most) const { return holder(key).integer(key, least, most); }
  [[noreturn]] void reject(const std::string& key, const std::string& objection) const {
    holder(key).reject(key, objection);
  }

  /// Throws CheckpointError for a field that asks for arithmetic that no drafter of ours has.
  void reject_other_arithmetic() const;

 private:
  Config top_;
  Config layer_;
  /// In order of precedence.
  std::vector<Config> places_;
  std::string names_;
};

}  // namespace tailrace
