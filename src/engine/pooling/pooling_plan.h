#pragma once

#include <deque>
#include <span>
#include <string>

#include "engine/inspection.h"
#include "engine/pooling/pooling_rank.h"

namespace tailrace {

/// As `validate`, and refuses the options that only generation can honour.
void validate_for_pooling(const EngineOptions& options);

struct PoolingPlan {
  PoolingLimits limits;
  /// For the user, or empty.
  std::string notice{};
};

/// `places` is as in `ChosenDevices`. Throws OutOfMemoryError if nothing fits.
PoolingPlan plan_pooling(const PoolingModel& model, const PoolingRecipe& recipe, const std::deque<PoolingRank>& ranks,
                         std::span<const int> places, const EngineOptions& options);

/// As `inspect`, but it finds only the checkpoint's first problem.
Inspection inspect_pooling(const std::filesystem::path& folder, const EngineOptions& options,
                           const PoolingRecipe& recipe, std::size_t gpu_bytes);

}  // namespace tailrace
