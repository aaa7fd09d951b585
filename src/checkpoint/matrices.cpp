#include "checkpoint/matrices.h"

#include <span>
#include <vector>

#include "base/half.h"
#include "base/text.h"
#include "checkpoint/advice.h"

namespace tailrace {
namespace {

constexpr int kNibblesInWord = 8;

/// Recognises it by its tensors, since older checkpoints do not declare their format.
void reject_compressed_tensors(TensorSet& tensors, const std::string& name) {
  if (!tensors.contains(name + ".weight_packed")) return;
  throw tensor_error(tensors.take(name + ".weight_packed", DType::i32),
                     concat("belongs to compressed-tensors. ", kFormatsRun));
}

WeightFormat format_of(const StoredTensor& weight, const Extent& outputs, const Extent& inputs) {
  if (outputs.size % kNibblesInWord == 0) {
    if (weight.shape == Shape{inputs.size, outputs.size / kNibblesInWord}) return WeightFormat::awq;
    if (weight.shape == Shape{inputs.size / kNibblesInWord, outputs.size}) return WeightFormat::gptq;
  }
  const bool is_gemv = weight.shape == Shape{outputs.size, inputs.size / kNibblesInWord};
  throw tensor_error(
      weight,
      concat("has shape ", describe(weight.shape), ", but the config gives [", inputs.formula, ", (", outputs.formula,
             ") / 8] = [", inputs.size, ", ", outputs.size, " / 8] for AWQ, or [", inputs.size, " / 8, ", outputs.size,
             "] for GPTQ. ", is_gemv ? "That is AWQ's GEMV layout. " : "", is_gemv ? kFormatsRun : kCheckConfig));
}

int group_size_of(const StoredTensor& scales, int outputs, int inputs) {
  for (const int group_size : {32, 64, 128}) {
    if (inputs % group_size == 0 && scales.shape == Shape{inputs / group_size, outputs}) return group_size;
  }
  throw tensor_error(scales, concat("has shape ", describe(scales.shape), ", but should be [", inputs,
                                    " / group size, ", outputs, "]. ", kFormatsRun));
}

void check_groups_are_in_order(const StoredTensor& groups, const StoredMatrix& matrix) {
  if (groups.shape != Shape{matrix.inputs}) {
    throw tensor_error(groups, concat("has shape ", describe(groups.shape), ", but should be [", matrix.inputs, "]"));
  }
  std::vector<std::int32_t> group_of(matrix.inputs);
  groups.source->read(groups.offset, std::as_writable_bytes(std::span(group_of)));
  for (int input = 0; input < matrix.inputs; ++input) {
    if (group_of[input] == input / matrix.group_size) continue;
    throw tensor_error(groups,
                       "scatters the inputs among the groups, as GPTQ does under `desc_act`, which Tailrace "
                       "does not run. Use a release without `desc_act`, or run `tailrace quantize` on the "
                       "original model");
  }
}

/// AutoGPTQ stores a bias of zeros for a linear that has none.
void drop_empty_bias(TensorSet& tensors, const std::string& name, const Extent& outputs) {
  if (!tensors.contains(name)) return;
  const StoredTensor bias = tensors.take_floats(name, {outputs});
  if (is_stand_in(bias)) return;
  std::vector<std::byte> bytes(bias.bytes());
  bias.source->read(bias.offset, bytes);
  for (int output = 0; output < outputs.size; ++output) {
    if (load_float(bytes.data(), bias.type, output) == 0) continue;
    throw tensor_error(bias, concat("is not zero, but the config gives this linear no bias. ", kCheckConfig));
  }
}

void take_packed(TensorSet& tensors, const std::string& name, const Extent& outputs, const Extent& inputs,
                 StoredMatrix& matrix) {
  matrix.weight = tensors.take(name + ".qweight", DType::i32);
  matrix.format = format_of(matrix.weight, outputs, inputs);
  matrix.scales = tensors.take(name + ".scales", DType::f16);
  matrix.group_size = group_size_of(matrix.scales, outputs.size, inputs.size);
  matrix.zeros = tensors.take(name + ".qzeros", DType::i32);
  const Shape expected{inputs.size / matrix.group_size, outputs.size / kNibblesInWord};
  if (matrix.zeros.shape != expected) {
    throw tensor_error(matrix.zeros, concat("has shape ", describe(matrix.zeros.shape), ", but its scales call for ",
                                            describe(expected), ". ", kFormatsRun));
  }
  if (matrix.format != WeightFormat::gptq) return;
  matrix.zero_offset = tensors.gptq_zero_offset();
  if (tensors.contains(name + ".g_idx")) check_groups_are_in_order(tensors.take(name + ".g_idx", DType::i32), matrix);
}

}  // namespace

std::shared_ptr<const StoredMatrix> take_matrix(TensorSet& tensors, const std::string& name, const Extent& outputs,
                                                const Extent& inputs, bool biased) {
  auto matrix = std::make_shared<StoredMatrix>();
  matrix->outputs = outputs.size;
  matrix->inputs = inputs.size;
  // XComposer2's GPTQ releases wrap each linear in another.
  const std::string stem = tensors.contains(name + ".linear.qweight") ? name + ".linear" : name;
  const auto take_weights = [&] {
    reject_compressed_tensors(tensors, stem);
    if (tensors.contains(stem + ".qweight")) {
      take_packed(tensors, stem, outputs, inputs, *matrix);
    } else {
      matrix->weight = tensors.take_floats(stem + ".weight", {outputs, inputs});
    }
    if (!biased && matrix->format == WeightFormat::gptq) drop_empty_bias(tensors, stem + ".bias", outputs);
  };
  if (!passes(tensors.problems(), take_weights)) matrix->weight = tensors.stand_in(name, {outputs.size, inputs.size});
  if (is_stand_in(matrix->weight)) tensors.ignore_containing(name + ".");
  if (biased) matrix->bias = tensors.take_floats(stem + ".bias", {outputs});
  return matrix;
}

}  // namespace tailrace
