#include "checkpoint/matrices.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>
#include <span>
#include <vector>

#include "base/half.h"
#include "base/text.h"
#include "checkpoint/advice.h"
#include "checkpoint/converted_source.h"

namespace tailrace {
namespace {

constexpr int kNibblesInWord = 8;
/// The groups of the devices' layouts.
constexpr int kSmallestGroup = 32;
constexpr int kLargestGroup = 128;

/// AutoGPTQ packs each zero point less one. For 0 it sets that nibble and all above it, and reads them all back as 0.
/// Any other word with a nibble of 15 comes from a packer that borrows, as GPTQModel's does.
std::uint32_t overflowed_zero_points(const std::byte* words, DType /*type*/, std::size_t index) {
  constexpr std::uint32_t kOnes = 0x11111111;
  std::uint32_t word = 0;
  std::memcpy(&word, words + index * sizeof word, sizeof word);
  const std::uint32_t full = word & word >> 1U & word >> 2U & word >> 3U & kOnes;
  const std::uint32_t below_full = ~full & (full - 1);
  return (word + kOnes) & ((word | below_full) == ~0U ? below_full : ~0U);
}

std::uint32_t reciprocal(const std::byte* scales, DType type, std::size_t index) {
  return std::bit_cast<std::uint32_t>(1 / load_float(scales, type, index));
}

void check_sides(const StoredMatrix& matrix) {
  if (matrix.outputs % kNibblesInWord == 0 && matrix.inputs % kSmallestGroup == 0) return;
  throw tensor_error(
      matrix.weight,
      concat("has ", matrix.outputs, " outputs and ", matrix.inputs, " inputs, but Tailrace runs quantised ",
             "linears with multiples of 8 and 32. Use a release that leaves this one unquantised"));
}

/// Takes the tensors of one linear layer.
class LinearReader {
 public:
  LinearReader(TensorSet& tensors, const std::string& name, const Extent& outputs, const Extent& inputs,
               StoredMatrix& matrix)
      : tensors_(tensors), hints_(tensors.hints()), name_(name), outputs_(outputs), inputs_(inputs), matrix_(matrix) {}

  void take_weights() {
    if (has(".qweight")) {
      take_awq_or_gptq();
    } else if (has(".weight_packed")) {
      is_uint8(type_of(".weight_packed")) ? take_fp4(".weight_packed") : take_packed_int4();
    } else if (has(".weight_scale_2") || (has(".weight_scale") && is_uint8(type_of(".weight")))) {
      take_fp4(".weight");
    } else if (has(".weight_scale_inv") || has(".weight_scale")) {
      // Despite the first name, both multiply unless the config says otherwise.
      take_8_bits(has(".weight_scale_inv") ? ".weight_scale_inv" : ".weight_scale");
    } else if (has(".scale") && (is_int8(type_of(".weight")) || type_of(".weight") == "F8_E4M3")) {
      take_8_bits(".scale");  // LMDeploy's SmoothQuant.
    } else {
      matrix_.weight = tensors_.take_floats(name_ + ".weight", {outputs_, inputs_});
      return;
    }
    tensors_.found().formats.insert(matrix_.format);
  }

  /// AutoGPTQ stores a bias of zeros for a linear that has none.
  void drop_empty_bias() {
    if (!has(".bias")) return;
    const StoredTensor bias = tensors_.take_floats(name_ + ".bias", {outputs_});
    if (is_stand_in(bias)) return;
    std::vector<std::byte> bytes(bias.bytes());
    bias.source->read(bias.offset, bytes);
    for (int output = 0; output < outputs_.size; ++output) {
      if (load_float(bytes.data(), bias.type, output) == 0) continue;
      throw tensor_error(bias, concat("is not zero, but the config gives this linear no bias. ", kCheckConfig));
    }
  }

 private:
  bool has(const char* part) const { return tensors_.contains(name_ + part); }
  const StoredTensor& take(const char* part, DType type) { return tensors_.take(name_ + part, type); }
  std::string_view type_of(const char* part) const { return tensors_.stored_type(name_ + part); }
  int groups() const { return ceil_div(inputs_.size, matrix_.scale_inputs); }

  void take_awq_or_gptq() {
    matrix_.weight = take(".qweight", DType::i32);
    matrix_.format = layout_of_qweight();
    check_sides(matrix_);
    matrix_.scales = take(".scales", DType::f16);
    find_group_size(
        [&](int groups) {
          return Shape{groups, outputs_.size};
        },
        concat("[", inputs_.size, " / group size, ", outputs_.size, "]"));
    take_zeros(".qzeros", {groups(), outputs_.size / kNibblesInWord});
    if (matrix_.format != WeightFormat::gptq) return;
    if (hints_.gptq_zeros_overflow) {
      matrix_.zeros = converted(matrix_.zeros, DType::i32, overflowed_zero_points, "zero points");
    } else {
      matrix_.zero_offset = hints_.gptq_zero_offset;
    }
    if (has(".g_idx") || (hints_.needs_group_indices && groups() > 1)) read_groups(take(".g_idx", DType::i32));
  }

  void take_packed_int4() {
    matrix_.format = WeightFormat::packed_int4;
    matrix_.weight = take(".weight_packed", DType::i32);
    check_weight_shape({outputs_.size, ceil_div(inputs_.size, kNibblesInWord)}, " / 8");
    check_sides(matrix_);
    matrix_.scales = take(".weight_scale", DType::f16);
    find_group_size(
        [&](int groups) {
          return Shape{outputs_.size, groups};
        },
        concat("[", outputs_.size, ", ", inputs_.size, " / group size]"));
    if (has(".weight_zero_point") || hints_.needs_zero_points) {
      take_zeros(".weight_zero_point", {outputs_.size / kNibblesInWord, groups()});
    }
    if (has(".weight_g_idx")) read_groups(take(".weight_g_idx", DType::i32));
    tensors_.ignore(name_ + ".weight_shape");
  }

  void take_8_bits(const char* scales) {
    const bool is_integer = hints_.has_int8 && is_int8(type_of(".weight"));
    matrix_.format = is_integer ? WeightFormat::int8 : WeightFormat::fp8;
    matrix_.weight = is_integer ? tensors_.take_int8(name_ + ".weight") : take(".weight", DType::f8_e4m3);
    check_weight_shape({outputs_.size, inputs_.size}, "");
    check_sides(matrix_);
    matrix_.scales = take(scales, DType::f32);
    find_blocks();
    if (hints_.scales_divide) matrix_.scales = converted(matrix_.scales, DType::f32, reciprocal, "reciprocals");
    ignore_input_scales();
  }

  /// ModelOpt's `codes` are ".weight", and compressed-tensors' ".weight_packed".
  void take_fp4(std::string_view codes) {
    const bool is_by_modelopt = codes == ".weight";
    const bool is_mx = !is_by_modelopt && is_uint8(type_of(".weight_scale"));
    matrix_.format = is_mx ? WeightFormat::mxfp4 : WeightFormat::nvfp4;
    matrix_.weight = tensors_.take(concat(name_, codes), DType::other);
    check_weight_shape({outputs_.size, ceil_div(inputs_.size, 2)}, " / 2");
    check_sides(matrix_);
    matrix_.scales = take(".weight_scale", is_mx ? DType::other : DType::f8_e4m3);
    set_span(1, is_mx ? kMxfp4Group : kNvfp4Group);
    if (matrix_.scales.shape != Shape{outputs_.size, groups()}) {
      reject_scales(concat("[", outputs_.size, ", ", inputs_.size, " / ", matrix_.group_size, "]"));
    }
    if (!is_mx) read_global_scale(is_by_modelopt ? ".weight_scale_2" : ".weight_global_scale", !is_by_modelopt);
    ignore_input_scales();
  }

  void read_global_scale(const char* part, bool divides) {
    const StoredTensor& tensor = take(part, DType::f32);
    if (tensor.elements() != 1) {
      throw tensor_error(tensor, concat("has shape ", describe(tensor.shape), ", but should be one number"));
    }
    std::array<std::byte, sizeof(float)> bytes{};
    tensor.source->read(tensor.offset, std::span(bytes).first(tensor.bytes()));
    const float stored = load_float(bytes.data(), tensor.type, 0);
    matrix_.global_scale = divides ? 1 / stored : stored;
    if (std::isfinite(matrix_.global_scale)) return;
    throw tensor_error(tensor, concat("is ", stored, ", which leaves no finite weight. Quantise the model again"));
  }

  /// Activations are never rounded by a stored scale.
  void ignore_input_scales() {
    for (const char* part : {".input_scale", ".input_global_scale", ".input_zero_point", ".activation_scale"}) {
      tensors_.ignore(name_ + part);
    }
  }

  WeightFormat layout_of_qweight() const {
    const Shape& shape = matrix_.weight.shape;
    const int outputs = outputs_.size;
    const int inputs = inputs_.size;
    if (outputs % kNibblesInWord == 0) {
      if (shape == Shape{inputs, outputs / kNibblesInWord}) return WeightFormat::awq;
      if (shape == Shape{inputs / kNibblesInWord, outputs}) return WeightFormat::gptq;
    }
    const bool is_gemv = shape == Shape{outputs, inputs / kNibblesInWord};
    throw tensor_error(
        matrix_.weight,
        concat("has shape ", describe(shape), ", but the config gives [", inputs_.formula, ", (", outputs_.formula,
               ") / 8] = [", inputs, ", ", outputs, " / 8] for AWQ, or [", inputs, " / 8, ", outputs, "] for GPTQ. ",
               is_gemv ? "That is AWQ's GEMV layout. " : "", is_gemv ? kFormatsRun : kCheckConfig));
  }

  void check_weight_shape(const Shape& expected, const char* divisor) const {
    if (matrix_.weight.shape == expected) return;
    throw tensor_error(matrix_.weight, concat("has shape ", describe(matrix_.weight.shape), ", but the config gives [",
                                              outputs_.formula, ", ", inputs_.formula, divisor,
                                              "] = ", describe(expected), ". ", kCheckConfig));
  }

  void set_span(int outputs, int inputs) {
    matrix_.scale_outputs = outputs;
    matrix_.scale_inputs = inputs == kOneGroup ? inputs_.size : std::min(inputs, inputs_.size);
    matrix_.group_size = std::gcd(std::gcd(matrix_.scale_inputs, inputs_.size), kLargestGroup);
  }

  /// Those that the config declares, then those that no shape leaves in doubt.
  std::vector<int> likely_group_sizes() const {
    std::vector<int> sizes(hints_.group_sizes.begin(), hints_.group_sizes.end());
    for (int size = kSmallestGroup; inputs_.size % size == 0; size *= 2) sizes.push_back(size);
    sizes.push_back(kOneGroup);
    return sizes;
  }

  /// `shape_of(groups)` is the scales' shape, which `formula` describes.
  template <typename ShapeOf>
  void find_group_size(const ShapeOf& shape_of, const std::string& formula) {
    for (const int size : likely_group_sizes()) {
      set_span(1, size);
      if (matrix_.scales.shape != shape_of(groups())) continue;
      tensors_.found().group_sizes.insert(size);
      return;
    }
    reject_scales(formula);
  }

  void find_blocks() {
    const Shape& shape = matrix_.scales.shape;
    const auto fits = [&](int outputs, int inputs) {
      set_span(outputs, inputs);
      return shape == Shape{ceil_div(outputs_.size, outputs), groups()};
    };
    if (matrix_.scales.elements() == 1) return set_span(outputs_.size, kOneGroup);
    if (shape == Shape{outputs_.size}) return set_span(1, kOneGroup);
    if (fits(hints_.block_outputs, hints_.block_inputs)) return;
    if (std::ranges::any_of(likely_group_sizes(), [&](int size) { return fits(1, size); })) return;
    reject_scales(concat("one number, one for each of the ", outputs_.size, " outputs, or one for each block of ",
                         hints_.block_outputs, " x ", hints_.block_inputs, " weights"));
  }

  [[noreturn]] void reject_scales(const std::string& expected) const {
    throw tensor_error(matrix_.scales, concat("has shape ", describe(matrix_.scales.shape), ", but should be ",
                                              expected, ". ", kFormatsRun));
  }

  void take_zeros(const char* part, const Shape& expected) {
    matrix_.zeros = take(part, DType::i32);
    if (matrix_.zeros.shape == expected) return;
    throw tensor_error(matrix_.zeros, concat("has shape ", describe(matrix_.zeros.shape), ", but its scales call for ",
                                             describe(expected), ". ", kFormatsRun));
  }

  void read_groups(const StoredTensor& indices) {
    if (indices.shape != Shape{inputs_.size}) {
      throw tensor_error(indices,
                         concat("has shape ", describe(indices.shape), ", but should be [", inputs_.size, "]"));
    }
    std::vector<std::int32_t> group_of(inputs_.size);
    indices.source->read(indices.offset, std::as_writable_bytes(std::span(group_of)));
    const auto [least, most] = std::ranges::minmax(group_of);
    // compressed-tensors' mark for indices that were never set.
    if (matrix_.format == WeightFormat::packed_int4 && least == -1 && most == -1) return;
    if (least < 0 || most >= groups()) {
      throw tensor_error(indices, concat("names group ", least < 0 ? least : most, ", but its scales have groups 0 to ",
                                         groups() - 1, ". The file is damaged; download it again"));
    }
    for (int input = 0; input < inputs_.size; ++input) {
      if (group_of[input] == input / matrix_.scale_inputs) continue;
      matrix_.input_groups = std::make_shared<const std::vector<std::int32_t>>(std::move(group_of));
      return;
    }
  }

  TensorSet& tensors_;
  const QuantizationHints& hints_;
  const std::string& name_;
  const Extent& outputs_;
  const Extent& inputs_;
  StoredMatrix& matrix_;
};

}  // namespace

std::shared_ptr<const StoredMatrix> take_matrix(TensorSet& tensors, const std::string& name, const Extent& outputs,
                                                const Extent& inputs, bool biased) {
  auto matrix = std::make_shared<StoredMatrix>();
  matrix->outputs = outputs.size;
  matrix->inputs = inputs.size;
  // XComposer2's GPTQ releases wrap each linear in another.
  const std::string stem = tensors.contains(name + ".linear.qweight") ? name + ".linear" : name;
  const auto take_weights = [&] {
    LinearReader reader(tensors, stem, outputs, inputs, *matrix);
    reader.take_weights();
    if (!biased && matrix->format == WeightFormat::gptq) reader.drop_empty_bias();
  };
  if (!passes(tensors.problems(), take_weights)) matrix->weight = tensors.stand_in(name, {outputs.size, inputs.size});
  if (is_stand_in(matrix->weight)) tensors.ignore_containing(name + ".");
  if (biased) matrix->bias = tensors.take_floats(stem + ".bias", {outputs});
  return matrix;
}

StoredMatrix take_mxfp4_experts(TensorSet& tensors, const std::string& name, const Extent& count, const Extent& outputs,
                                const Extent& inputs) {
  const Extent groups{ceil_div(inputs.size, kMxfp4Group), concat(inputs.formula, " / ", kMxfp4Group)};
  StoredMatrix matrix;
  matrix.format = WeightFormat::mxfp4;
  matrix.outputs = outputs.size;
  matrix.inputs = inputs.size;
  matrix.group_size = matrix.scale_inputs = kMxfp4Group;
  matrix.weight = tensors.take_bytes(name + "_blocks", {count, outputs, groups, {kMxfp4Group / 2, "16"}});
  matrix.scales = tensors.take_bytes(name + "_scales", {count, outputs, groups});
  if (is_stand_in(matrix.scales)) matrix.weight = matrix.scales;
  if (!is_stand_in(matrix.weight)) check_sides(matrix);
  matrix.weight.shape = {outputs.size, inputs.size / 2};
  matrix.scales.shape = {outputs.size, groups.size};
  tensors.found().formats.insert(matrix.format);
  return matrix;
}

}  // namespace tailrace
