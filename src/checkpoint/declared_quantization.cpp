#include "checkpoint/declared_quantization.h"

#include <limits>

#include "base/error.h"
#include "base/text.h"
#include "checkpoint/advice.h"

namespace tailrace {
namespace {

constexpr const char* kMethod = "quant_method";
constexpr int kLargestInt = std::numeric_limits<int>::max();

[[noreturn]] void reject_format(const Config& quantization, const std::string& key) {
  quantization.reject(key, std::string(kFormatsRun));
}

void check_bits(const Config& quantization) {
  if (quantization.integer("bits", 1, kLargestInt, 4) != 4) reject_format(quantization, "bits");
}

void check_awq(const Config& quantization) {
  // transformers 5 renamed `version`.
  for (const char* layout : {"version", "format"}) {
    if (ascii_lower(quantization.text(layout, "gemm")) != "gemm") reject_format(quantization, layout);
  }
  check_bits(quantization);
  if (!quantization.flag("zero_point", true)) quantization.reject("zero_point", "Tailrace's AWQ needs zero points");
}

}  // namespace

DeclaredQuantization::DeclaredQuantization(const std::filesystem::path& folder, const std::vector<Config>& configs) {
  for (const Config& config : configs) {
    const Config quantization = config.object("quantization_config");
    if (quantization.keys().empty()) continue;
    declarations_.push_back(quantization);
    const std::string method = ascii_lower(quantization.text(kMethod, ""));
    if (method == "awq") {
      check_awq(quantization);
    } else if (method == "gptq") {
      read_gptq(quantization);
    } else {
      reject_format(quantization, kMethod);
    }
  }
  // AutoGPTQ's own file, which is all that older checkpoints have.
  const std::filesystem::path side_file = folder / "quantize_config.json";
  if (std::error_code ignored; std::filesystem::exists(side_file, ignored)) {
    const Config quantization = Config::read(side_file);
    if (ascii_lower(quantization.text(kMethod, "gptq")) == "gptq") read_gptq(quantization);
  }
}

void DeclaredQuantization::read_gptq(const Config& quantization) {
  for (const char* key : {"checkpoint_format", "format"}) {
    const std::string layout = ascii_lower(quantization.text(key, "gptq"));
    if (layout != "gptq" && layout != "gptq_v2") reject_format(quantization, key);
    if (layout == "gptq_v2") gptq_zero_offset_ = 0;
  }
  if (quantization.flag("is_marlin_format", false)) reject_format(quantization, "is_marlin_format");
  check_bits(quantization);
}

void DeclaredQuantization::check_agrees(const std::string& format, const std::set<int>& group_sizes) const {
  for (const Config& quantization : declarations_) {
    if (group_sizes.empty()) quantization.reject(kMethod, concat("no tensor is quantised. ", kCheckConfig));
    if (ascii_lower(quantization.text(kMethod)) != format) {
      quantization.reject(kMethod, concat("the tensors are laid out as \"", format, "\". ", kCheckConfig));
    }
    if (!group_sizes.contains(quantization.integer("group_size", -1, kLargestInt, *group_sizes.begin()))) {
      quantization.reject("group_size", concat("the tensors have groups of ", join(group_sizes), ". ", kCheckConfig));
    }
  }
}

}  // namespace tailrace
