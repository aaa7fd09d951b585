#include "checkpoint/declared_quantization.h"

#include <algorithm>
#include <initializer_list>
#include <limits>

#include "base/error.h"
#include "base/text.h"
#include "checkpoint/advice.h"

namespace tailrace {
namespace {

constexpr const char* kMethod = "quant_method";
constexpr const char* kGroupSize = "group_size";
constexpr int kLargestInt = std::numeric_limits<int>::max();
constexpr int kLargestGroup = 1 << 24;
constexpr int kSmallestGroup = 32;

[[noreturn]] void reject_format(const Config& quantization, const std::string& key) {
  quantization.reject(key, std::string(kFormatsRun));
}

/// The field's text in lower case, which must be one of `choices`. The first stands for an absent field.
std::string choice_of(const Config& fields, const std::string& key, std::initializer_list<const char*> choices) {
  std::string text = ascii_lower(fields.text(key, *choices.begin()));
  if (std::ranges::find(choices, text) == choices.end()) reject_format(fields, key);
  return text;
}

void check_bits(const Config& fields, const std::string& key, int bits) {
  if (fields.integer(key, 1, kLargestInt, bits) != bits) reject_format(fields, key);
}

void check_awq(const Config& quantization) {
  // transformers 5 renamed `version`.
  for (const char* layout : {"version", "format"}) choice_of(quantization, layout, {"gemm"});
  check_bits(quantization, "bits", 4);
  if (!quantization.flag("zero_point", true)) quantization.reject("zero_point", "Tailrace's AWQ needs zero points");
}

void check_packing(const Config& fields) {
  choice_of(fields, "format", {"pack-quantized", "float-quantized", "naive-quantized", "mixed-precision"});
}

std::string_view name_of(WeightFormat format) {
  if (format == WeightFormat::awq) return "awq";
  if (format == WeightFormat::gptq) return "gptq";
  return format == WeightFormat::packed_int4 ? "compressed-tensors" : "fp8";
}

}  // namespace

std::string format_name(const FoundQuantization& found) {
  return std::string(found.formats.empty() ? "hf" : name_of(*found.formats.begin()));
}

bool goes_by(const FoundQuantization& found, std::string_view name) {
  if (found.formats.empty()) return name == "hf";
  return std::ranges::any_of(found.formats, [&](WeightFormat format) {
    return name == name_of(format) || (format == WeightFormat::fp8 && name == "compressed-tensors");
  });
}

DeclaredQuantization::DeclaredQuantization(const std::filesystem::path& folder, const std::vector<Config>& configs) {
  for (const Config& config : configs) {
    // compressed-tensors first used the second name.
    for (const char* key : {"quantization_config", "compression_config"}) {
      if (const Config quantization = config.object(key); !quantization.keys().empty()) read(quantization);
    }
  }
  // AutoGPTQ's own file, which is all that older checkpoints have.
  const std::filesystem::path side_file = folder / "quantize_config.json";
  if (std::error_code ignored; std::filesystem::exists(side_file, ignored)) {
    const Config quantization = Config::read(side_file);
    if (ascii_lower(quantization.text(kMethod, "gptq")) == "gptq") read_gptq(quantization);
  }
}

void DeclaredQuantization::read(const Config& quantization) {
  declarations_.push_back(quantization);
  const std::string method = ascii_lower(quantization.text(kMethod, ""));
  if (method == "awq") {
    check_awq(quantization);
    read_group_size(quantization);
    grouped_.push_back(quantization);
  } else if (method == "gptq") {
    read_gptq(quantization);
    grouped_.push_back(quantization);
  } else if (method == "fp8") {
    read_fp8(quantization);
  } else if (method == "compressed-tensors") {
    read_compressed_tensors(quantization);
  } else {
    reject_format(quantization, kMethod);
  }
}

void DeclaredQuantization::read_group_size(const Config& fields) {
  if (!fields.has(kGroupSize)) return;
  const int size = fields.integer(kGroupSize, kOneGroup, kLargestGroup);
  if (size != kOneGroup && (size == 0 || size % kSmallestGroup != 0)) reject_format(fields, kGroupSize);
  hints_.group_sizes.insert(size);
}

void DeclaredQuantization::read_block(const Config& fields, const std::string& key) {
  if (!fields.has(key)) return;
  const std::vector<std::int64_t> sides = fields.sizes(key);
  const auto is_sound = [](std::int64_t side) { return side >= 1 && side <= kLargestGroup; };
  if (sides.size() != 2 || !std::ranges::all_of(sides, is_sound) || sides[1] % kSmallestGroup != 0) {
    fields.reject(key, "should be a block's outputs, then its inputs, which are a multiple of 32");
  }
  hints_.block_outputs = static_cast<int>(sides[0]);
  hints_.block_inputs = static_cast<int>(sides[1]);
}

void DeclaredQuantization::read_gptq(const Config& quantization) {
  for (const char* key : {"checkpoint_format", "format"}) {
    if (choice_of(quantization, key, {"gptq", "gptq_v2"}) == "gptq_v2") hints_.gptq_zero_offset = 0;
  }
  if (quantization.flag("is_marlin_format", false)) reject_format(quantization, "is_marlin_format");
  // GPTQModel's rotations turn activations too.
  if (quantization.has("rotation")) reject_format(quantization, "rotation");
  check_bits(quantization, "bits", 4);
  read_group_size(quantization);
  hints_.needs_group_indices |= quantization.flag("desc_act", false) && !quantization.flag("static_groups", false);
}

void DeclaredQuantization::read_fp8(const Config& quantization) {
  choice_of(quantization, "fmt", {"e4m3"});
  choice_of(quantization, "activation_scheme", {"dynamic", "static"});
  read_block(quantization, "weight_block_size");
}

void DeclaredQuantization::read_compressed_tensors(const Config& quantization) {
  check_packing(quantization);
  choice_of(quantization.object("sparsity_config"), "format", {"dense"});
  if (!quantization.object("transform_config").keys().empty()) {
    quantization.reject("transform_config", "Tailrace applies no transforms. Use a release without them");
  }
  if (quantization.has("kv_cache_scheme")) {
    quantization.reject("kv_cache_scheme",
                        "only `quant_policy` sets the bits of Tailrace's KV cache. To run these weights all the same, "
                        "set the field to None in hf_overrides");
  }
  const Config schemes = quantization.object("config_groups");
  const std::vector<std::string> names = schemes.keys();
  for (const std::string& name : names) read_scheme(schemes.object(name));
  hints_.needs_zero_points = !names.empty() && std::ranges::none_of(names, [&](const std::string& name) {
    return schemes.object(name).object("weights").flag("symmetric", true);
  });
}

void DeclaredQuantization::read_scheme(const Config& scheme) {
  check_packing(scheme);
  if (scheme.has("output_activations")) reject_format(scheme, "output_activations");
  const Config weights = scheme.object("weights");
  read_group_size(weights);
  if (choice_of(weights, "type", {"int", "float"}) == "float") {
    check_bits(weights, "num_bits", 8);
    choice_of(weights, "strategy", {"tensor", "channel", "group", "block"});
    if (!weights.flag("symmetric", true)) reject_format(weights, "symmetric");
    read_block(weights, "block_structure");
    const Config activations = scheme.object("input_activations");
    choice_of(activations, "type", {"float"});
    check_bits(activations, "num_bits", 8);
    return;
  }
  check_bits(weights, "num_bits", 4);
  if (scheme.has("input_activations")) reject_format(scheme, "input_activations");
  if (choice_of(weights, "strategy", {"group", "channel"}) == "channel") {
    hints_.group_sizes.insert(kOneGroup);
  } else {
    grouped_.push_back(weights);
  }
}

void DeclaredQuantization::check_agrees(const FoundQuantization& found) const {
  for (const Config& quantization : declarations_) {
    if (found.formats.empty()) quantization.reject(kMethod, concat("no tensor is quantised. ", kCheckConfig));
    if (!goes_by(found, ascii_lower(quantization.text(kMethod)))) {
      quantization.reject(kMethod, concat("the tensors are laid out as \"", format_name(found), "\". ", kCheckConfig));
    }
  }
  for (const Config& fields : grouped_) {
    if (!fields.has(kGroupSize) || found.group_sizes.contains(fields.integer(kGroupSize, kOneGroup, kLargestGroup)))
      continue;
    const std::string sizes =
        found.group_sizes.empty() ? "no 4-bit groups" : concat("groups of ", join(found.group_sizes));
    fields.reject(kGroupSize, concat("the tensors have ", sizes, ". ", kCheckConfig));
  }
}

}  // namespace tailrace
