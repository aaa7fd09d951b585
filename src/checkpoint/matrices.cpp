#include "checkpoint/matrices.h"

#include <limits>

#include "base/text.h"
#include "checkpoint/advice.h"

namespace tailrace {
namespace {

constexpr const char* kQuantization = "quantization_config";
constexpr int kNibblesInWord = 8;
constexpr int kLargestInt = std::numeric_limits<int>::max();

/// Recognises other formats by their tensors, since older checkpoints do not declare theirs.
void reject_other_formats(TensorSet& tensors, const std::string& name) {
  for (const auto& [suffix, format] : {std::pair{".g_idx", "GPTQ"}, {".weight_packed", "compressed-tensors"}}) {
    if (!tensors.contains(name + suffix)) continue;
    throw tensor_error(tensors.take(name + suffix, DType::i32), concat("belongs to ", format, ". ", kFormatsRun));
  }
}

void check_packed_weight(const StoredTensor& weight, const Extent& outputs, const Extent& inputs) {
  const Shape expected{inputs.size, outputs.size / kNibblesInWord};
  if (outputs.size % kNibblesInWord == 0 && weight.shape == expected) return;
  std::string advice(kCheckConfig);
  if (weight.shape == Shape{inputs.size / kNibblesInWord, outputs.size}) {
    advice = concat("That is GPTQ's layout. ", kFormatsRun);
  } else if (weight.shape == Shape{outputs.size, inputs.size / kNibblesInWord}) {
    advice = concat("That is AWQ's GEMV layout. ", kFormatsRun);
  }
  throw tensor_error(weight,
                     concat("has shape ", describe(weight.shape), ", but the config gives [", inputs.formula, ", (",
                            outputs.formula, ") / 8] = [", inputs.size, ", ", outputs.size, " / 8]. ", advice));
}

int group_size_of(const StoredTensor& scales, int outputs, int inputs) {
  for (const int group_size : {32, 64, 128}) {
    if (inputs % group_size == 0 && scales.shape == Shape{inputs / group_size, outputs}) return group_size;
  }
  throw tensor_error(scales, concat("has shape ", describe(scales.shape), ", but should be [", inputs,
                                    " / group size, ", outputs, "]. ", kFormatsRun));
}

void take_awq(TensorSet& tensors, const std::string& name, const Extent& outputs, const Extent& inputs,
              StoredMatrix& matrix) {
  matrix.format = WeightFormat::awq;
  matrix.weight = tensors.take(name + ".qweight", DType::i32);
  check_packed_weight(matrix.weight, outputs, inputs);
  matrix.scales = tensors.take(name + ".scales", DType::f16);
  matrix.group_size = group_size_of(matrix.scales, outputs.size, inputs.size);
  matrix.zeros = tensors.take(name + ".qzeros", DType::i32);
  const Shape expected{inputs.size / matrix.group_size, outputs.size / kNibblesInWord};
  if (matrix.zeros.shape != expected) {
    throw tensor_error(matrix.zeros, concat("has shape ", describe(matrix.zeros.shape), ", but its scales call for ",
                                            describe(expected), ". ", kFormatsRun));
  }
}

}  // namespace

void check_quantization_is_supported(const Config& config) {
  const Config quantization = config.object(kQuantization);
  if (quantization.keys().empty()) return;
  const std::string objection(kFormatsRun);
  if (ascii_lower(quantization.text("quant_method", "")) != "awq") quantization.reject("quant_method", objection);
  // transformers 5 renamed `version`.
  for (const char* layout : {"version", "format"}) {
    if (ascii_lower(quantization.text(layout, "gemm")) != "gemm") quantization.reject(layout, objection);
  }
  if (quantization.integer("bits", 1, kLargestInt, 4) != 4) quantization.reject("bits", objection);
  if (!quantization.flag("zero_point", true)) quantization.reject("zero_point", "Tailrace's AWQ needs zero points");
}

void check_quantization_agrees(const Config& config, const std::set<int>& group_sizes) {
  const Config quantization = config.object(kQuantization);
  if (quantization.keys().empty()) return;
  if (group_sizes.empty()) {
    quantization.reject("quant_method", concat("no tensor is quantised. ", kCheckConfig));
  }
  if (!group_sizes.contains(quantization.integer("group_size", -1, kLargestInt, *group_sizes.begin()))) {
    quantization.reject("group_size", concat("the tensors have groups of ", join(group_sizes), ". ", kCheckConfig));
  }
}

std::shared_ptr<const StoredMatrix> take_matrix(TensorSet& tensors, const std::string& name, const Extent& outputs,
                                                const Extent& inputs, bool biased) {
  auto matrix = std::make_shared<StoredMatrix>();
  matrix->outputs = outputs.size;
  matrix->inputs = inputs.size;
  const auto take_weights = [&] {
    reject_other_formats(tensors, name);
    if (tensors.contains(name + ".qweight")) {
      take_awq(tensors, name, outputs, inputs, *matrix);
    } else {
      matrix->weight = tensors.take_floats(name + ".weight", {outputs, inputs});
    }
  };
  if (!passes(tensors.problems(), take_weights)) matrix->weight = tensors.stand_in(name, {outputs.size, inputs.size});
  if (is_stand_in(matrix->weight)) tensors.ignore_containing(name + ".");
  if (biased) matrix->bias = tensors.take_floats(name + ".bias", {outputs});
  return matrix;
}

}  // namespace tailrace
