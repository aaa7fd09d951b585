#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "layers/drafter/spec.h"
#include "layers/vision/spec.h"
#include "models/readers/decoder.h"
#include "models/text/llama.h"

namespace tailrace {

/// What a family finds in a checkpoint, but for the compute types.
struct ModelParts {
  DecoderSpec decoder;
  std::optional<VisionSpec> vision{};
  std::string variant{};
  /// Set if the checkpoint has an MTP head. Its faults count only if it is wanted, so it is read on demand.
  std::function<DrafterSpec(const DecoderSpec& target)> read_mtp{};
};

struct Family {
  /// Ours, as `Model::family` gives it.
  std::string_view name;
  /// How config.json names it.
  std::string_view model_type;
  std::string_view architecture;
  ModelParts (*read)(const DecoderSource& source, bool language_model_only);
  /// The object that holds the decoder's fields, if they are not at the top.
  std::string_view decoder_config{};
  /// Whether transformers lacks it, so that its authors' code defines it.
  bool has_own_code = false;
  /// Of a text family whose tensors have Llama's names, for a vision model that renames them. Otherwise null.
  LlamaLayout (*layout)(const Config& config) = nullptr;
  bool takes_images = false;
};

/// Throws CheckpointError, listing the families, if the config names none of them.
const Family& find_family(const Config& config);
/// The same, among those that may be any vision model's decoder.
const Family& find_text_family(const Config& config);
/// The family that the tensors show: some XComposer configs claim to be InternLM2's.
const Family& confirm_family(const Family& claimed, const TensorSet& tensors);

/// Throws CheckpointError if the object is absent.
Config nested_config(const Config& config, const std::string& key);

#define LLAMA_FAMILY(model_type, ...) LlamaLayout model_type##_layout(const Config& config);
#define TEXT_FAMILY(name, ...) DecoderSpec read_##name(const DecoderSource& source);
#define HYBRID_FAMILY(model_type, ...) ModelParts read_##model_type(const DecoderSource& source);
#define VISION_FAMILY(name, ...) ModelParts read_##name(const DecoderSource& source, bool language_model_only);
#include "models/families.def"

/// XComposer's mark.
bool has_partial_lora(const TensorSet& tensors);

}  // namespace tailrace
