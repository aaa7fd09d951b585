#include "checkpoint/wrappers.h"

#include <algorithm>

#include "checkpoint/word_list.h"

namespace tailrace {

std::string unwrapped(const std::string& name) {
  std::string kept;
  for (std::size_t start = 0; start < name.size();) {
    const std::size_t end = std::min(name.find('.', start), name.size());
    const std::string_view part = std::string_view(name).substr(start, end - start);
    const bool wraps = is_among(" _orig_mod _fsdp_wrapped_module _checkpoint_wrapped_module ", part) ||
                       (kept.empty() && is_among(" module _forward_module pretrained_model ", part));
    if (!wraps) kept.append(name, start, end + 1 - start);
    start = end + 1;
  }
  return kept;
}

bool is_trainers_head(std::string_view module) {
  return is_among(" classifier reward_head score v_head value_head ", module);
}

}  // namespace tailrace
