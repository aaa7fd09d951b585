#pragma once

#include <array>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/config.h"
#include "checkpoint/quantization_notes.h"

namespace tailrace {

/// The values of `model_format`: LMDeploy's, and the last two.
inline constexpr auto kFormatNames =
    std::to_array<std::string_view>({"hf", "awq", "gptq", "compressed-tensors", "fp8", "mxfp4", "nvfp4", "int8"});

/// One of kFormatNames. A checkpoint that mixes formats goes by its 4-bit one.
std::string format_name(const FoundQuantization& found);

/// Whether `name`, a format's or a `quant_method`, may stand for these tensors. Some tools store several formats.
bool goes_by(const FoundQuantization& found, std::string_view name);

/// What a checkpoint's configs say of its quantisation.
class DeclaredQuantization {
 public:
  /// Reads the `quantization_config` of each of `configs`, and the folder's quantize_config.json and
  /// hf_quant_config.json. Throws CheckpointError if they declare a format that we do not run.
  DeclaredQuantization(const std::filesystem::path& folder, const std::vector<Config>& configs);

  const QuantizationHints& hints() const { return hints_; }
  /// Whether they describe a quantised KV cache, which only `quant_policy` gives here.
  bool rounds_cache() const { return rounds_cache_; }
  /// Whether all their FP8 weights are meant for inputs in FP8.
  bool rounds_activations() const { return has_fp8_inputs_ && !has_wide_inputs_; }

  /// Throws CheckpointError if the configs contradict what was found in the tensors, or have a field that we do not
  /// know.
  void check_agrees(const FoundQuantization& found) const;

 private:
  void read(const Config& quantization, const std::string& method);
  /// The fields that a whole config shares with its rules for some linears.
  void read_linears(const Config& fields, const std::string& method);
  void read_group_size(const Config& fields, const std::string& key);
  void read_block(const Config& fields, const std::string& key);
  void read_gptq(const Config& quantization);
  void read_auto_round(const Config& quantization);
  void read_compressed_tensors(const Config& quantization);
  /// `packing` is the `format` of the whole config.
  void read_scheme(const Config& scheme, const std::string& packing);
  void read_8_bit_scheme(const Config& scheme, const Config& weights, bool is_float);
  void read_smooth_quant(const Config& quantization);
  void read_modelopt(const Config& quantization);
  /// `fields` are the whole model's or one linear's.
  void read_modelopt_algorithm(const Config& fields);

  std::vector<Config> declarations_;
  /// Objects whose `group_size` some 4-bit tensors must have.
  std::vector<Config> grouped_;
  /// Every object that was read, nested ones too.
  std::vector<Config> read_objects_;
  QuantizationHints hints_;
  std::string gptq_layout_;
  bool has_block_ = false;
  bool is_asymmetric_ = false;
  bool is_by_gptqmodel_ = false;
  bool rounds_cache_ = false;
  /// Of the schemes with FP8 weights.
  bool has_fp8_inputs_ = false;
  bool has_wide_inputs_ = false;
};

}  // namespace tailrace
