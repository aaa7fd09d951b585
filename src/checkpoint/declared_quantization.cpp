#include "checkpoint/declared_quantization.h"

#include <algorithm>
#include <initializer_list>
#include <limits>
#include <utility>

#include "base/error.h"
#include "base/text.h"
#include "base/weight_formats.h"
#include "checkpoint/advice.h"
#include "checkpoint/quantization_fields.h"
#include "checkpoint/word_list.h"

namespace tailrace {
namespace {

constexpr const char* kMethod = "quant_method";
constexpr std::string_view kCompressed = "compressed-tensors";
constexpr std::string_view kAutoRound = "auto-round";
constexpr std::string_view kModelOpt = "modelopt";
constexpr const char* kModelOptAlgorithm = "quant_algo";
constexpr const char* kAutoRoundPacking = "packing_format";
constexpr const char* kGroupSize = "group_size";
constexpr int kLargestInt = std::numeric_limits<int>::max();
constexpr int kLargestDeclaredGroup = 1 << 24;
constexpr int kGroupMultiple = 32;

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

/// Refuses other widths of weight, word or activation, under the names of GPTQModel, AutoAWQ and AutoRound.
void check_widths(const Config& fields, int bits) {
  for (const char* key : {"bits", "w_bit", "wbits"}) check_bits(fields, key, bits);
  if (bits == 8) {
    choice_of(fields, "pack_dtype", {"int32", "int8", "int16", "int64"});  // FP8 is not packed.
    choice_of(fields, "data_type", {"fp", "fp8", "fp8_sym", "block_fp8", "block_fp8_sym"});
    fields.integer("act_bits", 8, kLargestInt, 8);
    return;
  }
  choice_of(fields, "pack_dtype", {"int32"});
  choice_of(fields, "data_type", {"int", "int_sym", "int_asym"});
  if (fields.integer("act_bits", 1, kLargestInt, 16) < 16) reject_format(fields, "act_bits");
}

// Symmetric AWQ stores its zero points all the same, so `zero_point` needs no handling.
void check_awq(const Config& quantization) {
  // transformers 5 renamed `version`, and its class inherits GPTQ's default for the third.
  for (const char* layout : {"version", "format"}) choice_of(quantization, layout, {"gemm"});
  choice_of(quantization, "checkpoint_format", {"gemm", "gptq"});
  if (ascii_lower(quantization.text("backend", "")) == "llm-awq") reject_format(quantization, "backend");
}

void check_fp8(const Config& quantization) {
  choice_of(quantization, "activation_scheme", {"dynamic", "static"});
  // Scales that are powers of two are stored as floats too.
  choice_of(quantization, "scale_fmt", {"float", "ue8m0"});
  choice_of(quantization, "expert_dtype", {"fp8"});
}

void check_fp8_type(const Config& fields) {
  for (const char* key : {"fmt", "format", "checkpoint_format"}) {
    choice_of(fields, key, {"e4m3", "float8_e4m3fn", "float8_e4m3", "fp8"});
  }
}

/// GPTQModel has a second name for the field.
std::string method_of(const Config& quantization, const std::string& fallback) {
  return ascii_lower(quantization.text(kMethod, quantization.text("method", fallback)));
}

/// ModelOpt's own file, and some of its configs, name no method.
std::string declared_method(const Config& quantization) {
  const std::string method = method_of(quantization, "");
  return method.empty() && quantization.has(kModelOptAlgorithm) ? std::string(kModelOpt) : method;
}

/// AutoRound has no layout of its own: it packs as AWQ does, or as either of GPTQ's formats.
std::string_view auto_round_layout(const Config& quantization) {
  const std::string packing = ascii_lower(quantization.text(kAutoRoundPacking, "auto"));
  if (is_among(" auto auto_round:auto_gptq auto_round:gptq ", packing)) return "gptq";
  if (is_among(" auto_round auto_round:gptqmodel ", packing)) return "gptq_v2";
  if (is_among(" auto_round:auto_awq auto_round:awq ", packing)) return "awq";
  quantization.reject(kAutoRoundPacking,
                      "Tailrace runs AutoRound's 4-bit integers, packed as \"auto_round:auto_gptq\", "
                      "\"auto_round:auto_awq\", \"auto_round:gptqmodel\" or \"auto_round\". Export it as one of those");
}

bool is_by_gptqmodel(const Config& quantization) {
  const Config meta = quantization.object("meta");
  const std::string key = "quantizer";
  const std::string tools = meta.is_text(key) ? meta.text(key) : join(meta.texts(key));
  return ascii_lower(tools).find("gptqmodel") != std::string::npos;
}

void check_packing(const Config& fields) {
  choice_of(fields, "format",
            {"pack-quantized", "float-quantized", "int-quantized", "naive-quantized", "nvfp4-pack-quantized",
             "mxfp4-pack-quantized", "mixed-precision"});
}

void check_fp4_scheme(const Config& weights, const Config& activations) {
  // They are never rounded, so any scheme of floats will do.
  choice_of(activations, "type", {"float"});
  const bool is_mx = choice_of(weights, "strategy", {"tensor_group", "group"}) == "group";
  check_bits(weights, kGroupSize, is_mx ? kMxfp4Group : kNvfp4Group);
  if (!weights.flag("symmetric", true)) reject_format(weights, "symmetric");
}

/// As `is_among` takes them: its name, then the methods that store it under theirs.
std::string_view names_of(WeightFormat format) {
  switch (format) {
    case WeightFormat::awq:
      return " awq ";
    case WeightFormat::gptq:
      return " gptq ";
    case WeightFormat::packed_int4:
      return " compressed-tensors ";
    case WeightFormat::fp8:
      return " fp8 compressed-tensors modelopt smooth_quant ";
    case WeightFormat::int8:
      return " int8 compressed-tensors smooth_quant ";
    case WeightFormat::mxfp4:
      return " mxfp4 compressed-tensors ";
    case WeightFormat::nvfp4:
      return " nvfp4 compressed-tensors modelopt ";
    case WeightFormat::dense:
      break;
  }
  return " hf ";
}

}  // namespace

std::string format_name(const FoundQuantization& found) {
  if (found.formats.empty()) return "hf";
  const std::string_view names = names_of(std::ranges::min(found.formats, {}, is_8_bit));
  return std::string(names.substr(1, names.find(' ', 1) - 1));
}

bool goes_by(const FoundQuantization& found, std::string_view name) {
  if (found.formats.empty()) return name == "hf";
  return std::ranges::any_of(found.formats, [&](WeightFormat format) { return is_among(names_of(format), name); });
}

DeclaredQuantization::DeclaredQuantization(const std::filesystem::path& folder, const std::vector<Config>& configs) {
  for (const Config& config : configs) {
    // compressed-tensors first used the second name.
    for (const char* key : {"quantization_config", "compression_config"}) {
      const Config quantization = config.object(key);
      if (quantization.keys().empty()) continue;
      const std::string method = declared_method(quantization);
      if (method == kAutoRound) {
        read_auto_round(quantization);
        continue;
      }
      if (!is_among(" awq gptq compressed-tensors fp8 mxfp4 modelopt smooth_quant ", method)) {
        reject_format(quantization, kMethod);
      }
      read(quantization, method);
      // compressed-tensors also describes models whose weights are merely sparse, or whose KV cache alone is rounded.
      if (method == kCompressed && quantization.is_off("config_groups")) continue;
      if (method == kModelOpt && !quantization.has(kModelOptAlgorithm)) continue;
      declarations_.push_back(quantization);
      if ((method == "awq" || method == "gptq") && quantization.is_off("dynamic")) grouped_.push_back(quantization);
    }
  }
  // ModelOpt's older releases declare their format only here.
  if (std::error_code ignored; std::filesystem::exists(folder / "hf_quant_config.json", ignored)) {
    const Config quantization = Config::read(folder / "hf_quant_config.json").object("quantization");
    if (!quantization.keys().empty()) read(quantization, std::string(kModelOpt));
    if (quantization.has(kModelOptAlgorithm)) declarations_.push_back(quantization);
  }
  // The file of AutoGPTQ and GPTQModel, which is all that older checkpoints have.
  const std::filesystem::path side_file = folder / "quantize_config.json";
  if (std::error_code ignored; std::filesystem::exists(side_file, ignored)) {
    const Config quantization = Config::read(side_file);
    const std::string method = method_of(quantization, "gptq");
    if (method == "gptq" || method == "awq" || method == "fp8") read(quantization, method);
  }
  hints_.gptq_zeros_overflow = is_asymmetric_ && !is_by_gptqmodel_ && hints_.gptq_zero_offset == 1;
}

void DeclaredQuantization::read(const Config& quantization, const std::string& method) {
  read_objects_.push_back(quantization);
  rounds_cache_ |= !quantization.is_off("kv_cache_scheme");
  rounds_cache_ |= !quantization.is_off("static_kv_dtype");
  if (method == kCompressed) return read_compressed_tensors(quantization);
  if (method == kModelOpt) return read_modelopt(quantization);
  if (method == "smooth_quant") return read_smooth_quant(quantization);
  if (method == "mxfp4") return;
  if (method == "awq") check_awq(quantization);
  if (method == "gptq") read_gptq(quantization);
  if (method == "fp8") {
    check_fp8(quantization);
    (quantization.is_off("activation_scheme") ? has_wide_inputs_ : has_fp8_inputs_) = true;
  }
  // GPTQModel's rotations apply to activations too.
  if (!quantization.is_off("rotation")) reject_format(quantization, "rotation");
  read_linears(quantization, method);
  // GPTQModel's settings for the linears that match a pattern.
  const Config rules = quantization.object("dynamic");
  for (const std::string& pattern : rules.keys()) {
    if (pattern.starts_with("-:")) continue;
    read_linears(read_objects_.emplace_back(rules.object(pattern)), method);
  }
}

void DeclaredQuantization::read_linears(const Config& fields, const std::string& method) {
  check_widths(fields, method == "fp8" ? 8 : 4);
  for (const char* key : {kGroupSize, "q_group_size"}) read_group_size(fields, key);
  is_asymmetric_ |= !fields.flag("sym", true);
  if (method != "fp8") return;
  check_fp8_type(fields);
  read_block(fields, "weight_block_size");
  const std::string semantics = "weight_scale_semantics";
  if (!fields.has(semantics)) return;
  if (ascii_lower(fields.text(semantics)) != "inverse") fields.reject(semantics, "Tailrace knows \"inverse\" only");
  hints_.scales_divide = true;
}

void DeclaredQuantization::read_group_size(const Config& fields, const std::string& key) {
  if (!fields.has(key)) return;
  const int size = fields.integer(key, kOneGroup, kLargestDeclaredGroup);
  if (size != kOneGroup && (size == 0 || size % kGroupMultiple != 0)) reject_format(fields, key);
  hints_.group_sizes.insert(size);
}

void DeclaredQuantization::read_block(const Config& fields, const std::string& key) {
  if (!fields.has(key)) return;
  const std::vector<std::int64_t> sides = fields.sizes(key);
  const auto is_sound = [](std::int64_t side) { return side >= 1 && side <= kLargestDeclaredGroup; };
  if (sides.size() != 2 || !std::ranges::all_of(sides, is_sound) || sides[1] % kGroupMultiple != 0) {
    fields.reject(key, "should be a block's outputs, then its inputs, which are a multiple of 32");
  }
  if (std::exchange(has_block_, true) && (sides[0] != hints_.block_outputs || sides[1] != hints_.block_inputs)) {
    fields.reject(key, concat("other linears have blocks of ", hints_.block_outputs, " x ", hints_.block_inputs,
                              ", and Tailrace runs one size of block in a model"));
  }
  hints_.block_outputs = static_cast<int>(sides[0]);
  hints_.block_inputs = static_cast<int>(sides[1]);
}

void DeclaredQuantization::read_gptq(const Config& quantization) {
  for (const char* key : {"checkpoint_format", "format"}) {
    if (!quantization.has(key)) continue;
    const std::string layout = choice_of(quantization, key, {"gptq", "gptq_v2"});
    if (!gptq_layout_.empty() && layout != gptq_layout_) {
      quantization.reject(
          key, concat("another field says \"", gptq_layout_, "\", whose zero points differ by one. ",
                      "Make `format` and `checkpoint_format` agree in config.json and ", "quantize_config.json"));
    }
    gptq_layout_ = layout;
    hints_.gptq_zero_offset = layout == "gptq" ? 1 : 0;
  }
  if (quantization.flag("is_marlin_format", false)) reject_format(quantization, "is_marlin_format");
  is_by_gptqmodel_ |= is_by_gptqmodel(quantization);
  is_asymmetric_ |= !quantization.has("sym");
  hints_.needs_group_indices |= quantization.flag("desc_act", false) && !quantization.flag("static_groups", false);
}

void DeclaredQuantization::read_auto_round(const Config& quantization) {
  read(quantization, std::string(kAutoRound));
  declarations_.push_back(quantization);
  hints_.gptq_zero_offset = auto_round_layout(quantization) == "gptq" ? 1 : 0;
  // Early releases named the packing here, and its zero points may differ by one from the default's.
  if (!quantization.has(kAutoRoundPacking) && quantization.text("backend", "").starts_with("auto_round")) {
    quantization.reject(kAutoRoundPacking, "`backend` names a packing. Set this field to the one that was used");
  }
  // The settings of the linears that differ from the rest, by name or pattern.
  const Config exceptions = quantization.object("extra_config");
  bool has_one_group_size = true;
  for (const std::string& name : exceptions.keys()) {
    const Config linear = exceptions.object(name);
    const bool is_quantised = linear.integer("bits", 1, kLargestInt, 4) < 16;
    if (is_quantised) read_linears(read_objects_.emplace_back(linear), std::string(kAutoRound));
    if (linear.integer("act_bits", 1, kLargestInt, 16) < 16) reject_format(linear, "act_bits");
    has_one_group_size &= !is_quantised || !linear.has(kGroupSize);
  }
  if (has_one_group_size) grouped_.push_back(quantization);
}

void DeclaredQuantization::read_compressed_tensors(const Config& quantization) {
  choice_of(quantization.object("sparsity_config"), "format", {"dense"});
  if (!quantization.is_off("transform_config")) {
    quantization.reject("transform_config", "Tailrace applies no transforms. Use a release without them");
  }
  const Config schemes = quantization.object("config_groups");
  if (!schemes.keys().empty() || quantization.text("format", "") != "dense") check_packing(quantization);
  const std::vector<std::string> names = schemes.keys();
  for (const std::string& name : names)
    read_scheme(schemes.object(name), quantization.text("format", "pack-quantized"));
  hints_.needs_zero_points = !names.empty() && std::ranges::none_of(names, [&](const std::string& name) {
    return schemes.object(name).object("weights").flag("symmetric", true);
  });
}

void DeclaredQuantization::read_scheme(const Config& scheme, const std::string& packing) {
  check_packing(scheme);
  if (scheme.has("output_activations")) reject_format(scheme, "output_activations");
  const Config weights = scheme.object("weights");
  read_objects_.insert(read_objects_.end(), {scheme, weights});
  if (!weights.is_off("dynamic")) reject_format(weights, "dynamic");
  const bool is_float = choice_of(weights, "type", {"int", "float"}) == "float";
  const int bits = weights.integer("num_bits", 1, kLargestInt, is_float ? 8 : 4);
  if (is_float && bits == 4) return check_fp4_scheme(weights, scheme.object("input_activations"));
  read_group_size(weights, kGroupSize);
  // Integers of 8 bits that are packed in words are another layout.
  if (is_float || (bits == 8 && scheme.text("format", packing) != "pack-quantized")) {
    check_bits(weights, "num_bits", 8);
    return read_8_bit_scheme(scheme, weights, is_float);
  }
  check_bits(weights, "num_bits", 4);
  if (scheme.has("input_activations")) reject_format(scheme, "input_activations");
  if (choice_of(weights, "strategy", {"group", "channel"}) == "channel") {
    hints_.group_sizes.insert(kOneGroup);
  } else {
    grouped_.push_back(weights);
  }
}

void DeclaredQuantization::read_8_bit_scheme(const Config& scheme, const Config& weights, bool is_float) {
  choice_of(weights, "strategy", {"tensor", "channel", "group", "block"});
  if (!weights.flag("symmetric", true)) reject_format(weights, "symmetric");
  read_block(weights, "block_structure");
  const Config activations = scheme.object("input_activations");
  choice_of(activations, "type", {is_float ? "float" : "int"});
  check_bits(activations, "num_bits", 8);
  if (is_float) (activations.keys().empty() ? has_wide_inputs_ : has_fp8_inputs_) = true;
  hints_.has_int8 |= !is_float;
}

// The smoothing is already in the norms and the weights.
void DeclaredQuantization::read_smooth_quant(const Config& quantization) {
  (choice_of(quantization, "quant_dtype", {"int8", "float8_e4m3fn"}) == "int8" ? hints_.has_int8 : has_fp8_inputs_) =
      true;
}

void DeclaredQuantization::read_modelopt(const Config& quantization) {
  // Asking for these marks them as known. They say again what the algorithms do.
  for (const char* key : {"config_groups", kGroupSize}) quantization.has(key);
  rounds_cache_ |= !quantization.is_off("kv_cache_quant_algo");
  if (ascii_lower(quantization.text(kModelOptAlgorithm, "")) != "mixed_precision") {
    return read_modelopt_algorithm(quantization);
  }
  const Config linears = quantization.object("quantized_layers");
  for (const std::string& name : linears.keys()) {
    read_modelopt_algorithm(read_objects_.emplace_back(linears.object(name)));
  }
}

void DeclaredQuantization::read_modelopt_algorithm(const Config& fields) {
  // Without one, only the KV cache is rounded.
  const std::string algorithm = ascii_lower(fields.text(kModelOptAlgorithm, ""));
  if (algorithm == "nvfp4" || algorithm == "w4a16_nvfp4") {
    check_bits(fields, kGroupSize, kNvfp4Group);
  } else if (algorithm == "fp8" || algorithm == "fp8_per_channel_per_token") {
    has_fp8_inputs_ = true;
  } else if (!algorithm.empty()) {
    fields.reject(kModelOptAlgorithm,
                  "of ModelOpt's formats Tailrace runs NVFP4, W4A16_NVFP4, FP8 and FP8_PER_CHANNEL_PER_TOKEN, alone or "
                  "mixed. Use a release in one of those");
  }
}

void DeclaredQuantization::check_agrees(const FoundQuantization& found) const {
  for (const Config& quantization : declarations_) {
    std::string method = declared_method(quantization);
    const char* key = method == kModelOpt ? kModelOptAlgorithm : kMethod;
    if (found.formats.empty()) quantization.reject(key, concat("no tensor is quantised. ", kCheckConfig));
    if (method == kAutoRound) key = kAutoRoundPacking;
    if (method == kAutoRound) method = auto_round_layout(quantization) == "awq" ? "awq" : "gptq";
    if (!goes_by(found, method)) {
      quantization.reject(key, concat("the tensors are laid out as \"", format_name(found), "\". ", kCheckConfig));
    }
  }
  for (const Config& fields : grouped_) {
    if (!fields.has(kGroupSize) ||
        found.group_sizes.contains(fields.integer(kGroupSize, kOneGroup, kLargestDeclaredGroup)))
      continue;
    const std::string sizes =
        found.group_sizes.empty() ? "no 4-bit groups" : concat("groups of ", join(found.group_sizes));
    fields.reject(kGroupSize, concat("the tensors have ", sizes, ". ", kCheckConfig));
  }
  if (found.formats.empty()) return;
  for (const Config& fields : read_objects_) reject_unknown_fields(fields);
}

}  // namespace tailrace
