#include "checkpoint/missing_formats.h"

#include "base/error.h"
#include "base/text.h"

namespace tailrace {
namespace {

std::optional<MissingFormat> fp4_named_by(const Config& fields, const std::string& key) {
  const std::string text = fields.is_text(key) ? ascii_lower(fields.text(key)) : "";
  if (text.find("nvfp4") != std::string::npos) {
    return MissingFormat{key, "NVFP4", "4-bit floats with an E4M3 scale for every 16 inputs"};
  }
  if (text.find("mxfp4") != std::string::npos) {
    return MissingFormat{key, "MXFP4", "4-bit floats with a power of two for every 32 inputs"};
  }
  return {};
}

}  // namespace

std::optional<MissingFormat> find_missing_format(const Config& quantization) {
  for (const char* key : {"quant_method", "format"}) {
    if (auto found = fp4_named_by(quantization, key)) return found;
  }
  // The rest are ModelOpt's fields. Asking for another tool's would mark them as known.
  if (quantization.text("quant_method", "modelopt") != "modelopt" || quantization.has("method")) return {};
  if (auto found = fp4_named_by(quantization, "quant_algo")) return found;
  const Config layers = quantization.object("quantized_layers");
  for (const std::string& layer : layers.keys()) {
    if (auto found = fp4_named_by(layers.object(layer), "quant_algo")) return found;
  }
  return {};
}

void reject_missing_format(const Config& quantization) {
  const std::optional<MissingFormat> format = find_missing_format(quantization);
  if (!format) return;
  quantization.reject(format->key, concat("Tailrace lacks kernels for ", format->name, " weights, which are ",
                                          format->weights, ", so use a 16-bit, FP8, AWQ or GPTQ release"));
}

}  // namespace tailrace
