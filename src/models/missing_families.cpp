#include "models/missing_families.h"

#include <array>
#include <string>

#include "base/error.h"
#include "base/text.h"
#include "checkpoint/word_list.h"

namespace tailrace {
namespace {

struct MissingFamily {
  /// As `is_among` takes them.
  std::string_view model_types;
  std::string_view name;
  std::string_view lacks;
};

constexpr auto kMissingFamilies = std::to_array<MissingFamily>({
    {" deepseek_v32 ", "DeepSeek-V3.2", "the indexer that makes its attention sparse"},
    {" deepseek_v4 ", "DeepSeek-V4",
     "attention over compressed caches with heads of 512, several residual streams, its routers, and FP4 experts"},
    {" glm_moe_dsa ", "GLM-5", "the indexer that makes its attention sparse"},
    {" nemotron_h ", "Nemotron-H or Nemotron 3", "Mamba-2 layers, and ungated MLPs and experts with a squared ReLU"},
});

}  // namespace

void reject_missing_family(const Config& config, std::string_view model_type) {
  for (const MissingFamily& family : kMissingFamilies) {
    if (!is_among(family.model_types, model_type)) continue;
    config.reject("model_type", concat("Tailrace cannot run ", family.name, ", as it lacks ", family.lacks));
  }
}

}  // namespace tailrace
