#pragma once

#include <array>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "layers/decoder_spec.h"
#include "layers/drafter/spec.h"
#include "layers/vision/spec.h"

namespace tailrace {

/// LMDeploy's names for drafting with the checkpoint's own MTP head. Either suits any family's.
inline constexpr std::array<std::string_view, 2> kMtpMethods{"qwen3_5_mtp", "deepseek_mtp"};

inline bool is_mtp_method(std::string_view method) { return method == kMtpMethods[0] || method == kMtpMethods[1]; }

struct DrafterOptions {
  /// "eagle", "eagle3", "dflash", "dspark" or one of kMtpMethods, or empty to ask for no learned drafter.
  std::string method{};
  std::string folder{};
  /// The user's `num_speculative_tokens`, or 0 for the drafter's own count.
  int drafts = 0;
  /// The user's `dflash_block_size`, which makes the count one less, or 0.
  int block_size = 0;
  /// Rounds its GEMMs to 4 bits, which can change only how often its drafts are kept.
  bool rounds = true;
  /// Without a method: uses the checkpoint's MTP head, if it has one that can run.
  bool prefers_mtp = false;
};

struct ModelOptions {
  /// "auto", "float16" or "bfloat16".
  std::string dtype = "auto";
  /// Empty, or a claim to check against the tensors: "hf", "awq", "gptq", "compressed-tensors" or "fp8".
  std::string model_format{};
  /// Empty, or a JSON object merged into config.json.
  std::string config_overrides{};
  /// From 1 up, the factor of dynamic NTK, in place of the checkpoint's own.
  double rope_scaling_factor = 0;
  /// Leaves out all that serves images alone.
  bool language_model_only = false;
  Numerics numerics = {};
  /// The folders of LoRA adapters, by name.
  std::map<std::string, std::string> adapters{};
  DrafterOptions drafter{};
  /// The user's, or 0.
  int session_len = 0;
  /// Ranks divide the experts among them, and never an expert.
  bool whole_experts = false;
  /// For a model that generates nothing. Its head may be missing, and any scoring head and `is_causal` are the caller's
  /// to read.
  bool body_only = false;
  /// Keeps the experts that each token took.
  bool logs_routes = false;
};

class Config;

/// Throws InvalidArgumentError for a bad option.
Config checked_overrides(const ModelOptions& options);
/// An override that neither the file nor the family has read is likely misspelt.
void reject_unknown_overrides(const Config& overrides, const Config& stored, const Config& merged,
                              const Config& decoder_config, std::string_view family);
struct ModelOrigin;

/// A checkpoint whose config agrees with its tensors. It keeps their files open.
struct Model {
  /// A `Family::name`.
  std::string family;
  /// Of xcomposer2: "vl", "4khd" or "2.5". Of InternVL: its decoder's family. Otherwise empty.
  std::string variant;
  /// As `ModelOptions::model_format`: "hf" unless some linear is quantised.
  std::string format;
  /// The longest sequence that the config provides for, RoPE scaling included.
  int context_limit = 0;
  DecoderSpec decoder;
  std::optional<VisionSpec> vision;
  /// For the user: what the checkpoint or an adapter holds that goes unused.
  std::vector<std::string> notices{};
  std::optional<DrafterSpec> drafter{};
  /// Null unless `open_model` made it.
  std::shared_ptr<const ModelOrigin> origin{};
  /// With no layers unless it has experts, and `ModelOptions::logs_routes` was set.
  RouteShape routes{};
};

/// Reads the config and the tensors' headers, and no weight. Throws CheckpointError for the folders' faults and
/// InvalidArgumentError for the options'.
Model open_model(const std::filesystem::path& folder, const ModelOptions& options);

struct ModelSurvey {
  /// Empty if the config does not tell.
  std::string family;
  /// Of every file and tensor, and the first of the config.
  std::vector<std::string> problems;
  /// Set if there are no problems.
  std::optional<Model> model;
};

/// Like `open_model`, but lists the folder's faults instead of throwing the first.
ModelSurvey survey_model(const std::filesystem::path& folder, const ModelOptions& options);

}  // namespace tailrace
