#pragma once

#include <cstddef>
#include <filesystem>
#include <string>
#include <vector>

#include "engine/options.h"

namespace tailrace {

struct RankMemory {
  std::string device;
  std::size_t free_bytes = 0;
  std::size_t weight_bytes = 0;
  // These two are 0 if the model does not fit.
  std::size_t step_bytes = 0;
  std::size_t cache_bytes = 0;
};

/// Each part is empty or 0 if a problem kept it from being found.
struct Inspection {
  std::string family;
  std::string variant;
  std::string model_format;
  std::string dtype;
  int context_limit = 0;
  std::vector<RankMemory> ranks;
  int cache_tokens = 0;
  /// Of all ranks.
  std::size_t host_cache_bytes = 0;
  int host_cache_tokens = 0;
  int session_len = 0;
  int max_batch_size = 0;
  /// As in `EngineInfo`.
  std::string speculation;
  /// A learned drafter's part of rank 0's weights.
  std::size_t drafter_bytes = 0;
  std::vector<std::string> notes;
  /// Why the model cannot run on these devices with these options.
  std::string misfit;
  /// The checkpoint's own.
  std::vector<std::string> problems;
};

/// What loading would find, from headers alone: on this machine, or on GPUs of `gpu_bytes` each if that is not 0.
/// Throws InvalidArgumentError for a bad option.
Inspection inspect(const std::filesystem::path& folder, const EngineOptions& options, std::size_t gpu_bytes);

}  // namespace tailrace
