#include "quantize/layer_tensors.h"

#include <algorithm>
#include <cmath>

#include "base/half.h"
#include "base/memory_source.h"
#include "checkpoint/matrices.h"

namespace tailrace {
namespace {

constexpr float kLargestF16 = 65504;

std::vector<float> inverses_of(std::span<const float> values) {
  std::vector<float> inverses(values.size());
  std::ranges::transform(values, inverses.begin(), [](float value) { return 1 / value; });
  return inverses;
}

/// Those whose names are `module`, a dot and more.
std::vector<StoredTensor> tensors_under(const NamedTensors& tensors, const std::string& module) {
  std::vector<StoredTensor> found;
  const std::string prefix = module + ".";
  for (auto entry = tensors.lower_bound(prefix); entry != tensors.end() && entry->first.starts_with(prefix); ++entry) {
    found.push_back(entry->second);
  }
  return found;
}

}  // namespace

std::vector<std::byte> bytes_of(const StoredTensor& tensor) {
  std::vector<std::byte> bytes(tensor.bytes());
  tensor.source->read(tensor.offset, bytes);
  return bytes;
}

StoredTensor tensor_in_memory(std::string name, DType type, Shape shape, std::vector<std::byte> bytes) {
  return {std::move(name), std::make_shared<MemorySource>(std::move(bytes)), 0, type, std::move(shape)};
}

std::vector<float> floats_of(const StoredTensor& tensor) {
  const std::vector<std::byte> bytes = bytes_of(tensor);
  std::vector<float> values(tensor.elements());
  for (std::size_t index = 0; index < values.size(); ++index) {
    values[index] = load_float(bytes.data(), tensor.type, index);
  }
  return values;
}

StoredTensor tensor_of_floats(std::string name, DType type, Shape shape, std::span<const float> values) {
  std::vector<std::byte> bytes(values.size() * size_of(type));
  for (std::size_t index = 0; index < values.size(); ++index) {
    const float value = values[index];
    store_float(bytes.data(), type, index, type == DType::f16 ? std::clamp(value, -kLargestF16, kLargestF16) : value);
  }
  return tensor_in_memory(std::move(name), type, std::move(shape), std::move(bytes));
}

void replace_linears(SublayerSpec& sublayer, const std::function<LinearPointer(const LinearPointer&)>& replace) {
  std::map<LinearPointer, LinearPointer> replacements;
  sublayer.visit_matrices([&](MatrixSource& matrix) {
    for (MatrixSlice& slice : matrix.slices) {
      LinearPointer& replacement = replacements[slice.stored];
      if (!replacement) replacement = replace(slice.stored);
      slice.stored = replacement;
    }
  });
}

void LayerTensors::divide_norm(const NormSpec& norm, std::vector<float>& factors) {
  const StoredTensor stored = current(source_.at(norm.weight.name));
  const DType type = widens_ ? DType::f32 : stored.type;
  const float offset = norm.stored_less_one ? 1 : 0;
  const std::vector<float> before = floats_of(stored);
  std::vector<float> values(before.size());
  for (std::size_t input = 0; input < values.size(); ++input) {
    values[input] = (before[input] + offset) * (1 / factors[input]) - offset;
  }
  values = floats_of(tensor_of_floats(stored.name, type, stored.shape, values));
  for (std::size_t input = 0; input < values.size(); ++input) {
    if (before[input] + offset == 0) continue;
    factors[input] = (before[input] + offset) / (values[input] + offset);
    if (std::isnormal(factors[input])) continue;
    // It was rounded to 0, as a small weight soon is when stored less one.
    values[input] = before[input];
    factors[input] = 1;
  }
  put(tensor_of_floats(stored.name, type, stored.shape, values));
}

void LayerTensors::multiply_inputs(const StoredMatrix& linear, std::span<const float> factors) {
  const std::string name = module_name(linear);
  if (!changed_.contains(name + ".qweight")) multiply(linear.weight, false, factors);
  for (const StoredTensor& half : adapter_halves(name, "_A.weight")) multiply(half, false, factors);
}

void LayerTensors::divide_outputs(const StoredMatrix& linear, std::span<const float> divisors) {
  if (std::ranges::all_of(divisors, [](float divisor) { return divisor == 1; })) return;
  const std::string name = module_name(linear);
  const std::vector<float> factors = inverses_of(divisors);
  if (const auto scales = changed_.find(name + ".scales"); scales != changed_.end()) {
    multiply(scales->second, false, factors);
  } else {
    multiply(linear.weight, true, factors);
  }
  if (linear.bias) multiply(*linear.bias, true, factors);
  for (const StoredTensor& half : adapter_halves(name, "_B.weight")) multiply(half, true, factors);
}

AdaptedSublayer LayerTensors::current(SublayerSpec original, const LoraSpec& lora) const {
  AdaptedSublayer now{std::move(original), {}};
  now.spec.input_norm = current(now.spec.input_norm);
  if (auto* delta_net = std::get_if<DeltaNetSpec>(&now.spec.body)) delta_net->norm = current(delta_net->norm);
  replace_linears(now.spec, [&](const LinearPointer& stored) {
    if (const auto found = lora.image.pairs.find(module_name(*stored)); found != lora.image.pairs.end()) {
      const LoraPair& pair = found->second;
      now.lora.image.pairs[found->first] = {current(*pair.lora_a), current(*pair.lora_b), pair.scale};
    }
    return current(*stored);
  });
  return now;
}

NormSpec LayerTensors::current(NormSpec norm) const {
  const auto found = changed_.find(norm.weight.name);
  if (found == changed_.end()) return norm;
  norm.weight = found->second;
  if (!norm.stored_less_one) return norm;
  std::vector<float> values = floats_of(norm.weight);
  for (float& value : values) value += 1;
  norm.weight = tensor_of_floats(norm.weight.name, DType::f32, norm.weight.shape, values);
  return norm;
}

const StoredTensor& LayerTensors::current(const StoredTensor& tensor) const {
  const auto found = changed_.find(tensor.name);
  return found == changed_.end() ? tensor : found->second;
}

LinearPointer LayerTensors::current(const StoredMatrix& matrix) const {
  const std::string name = module_name(matrix);
  TensorSet own("the quantised layer");
  for (const StoredTensor& tensor : tensors_under(changed_, name)) own.add(tensor, std::string(name_of(tensor.type)));
  const auto add_unchanged = [&](const StoredTensor& tensor) {
    if (!own.contains(tensor.name)) own.add(tensor, std::string(name_of(tensor.type)));
  };
  if (!own.contains(name + ".qweight")) add_unchanged(matrix.weight);
  if (matrix.bias) add_unchanged(*matrix.bias);
  return take_matrix(own, name, {matrix.outputs, "outputs"}, {matrix.inputs, "inputs"}, matrix.bias.has_value());
}

std::vector<StoredTensor> LayerTensors::adapter_halves(const std::string& linear, const std::string& ending) const {
  std::vector<StoredTensor> halves = tensors_under(source_, linear);
  std::erase_if(halves, [&](const StoredTensor& tensor) { return !tensor.name.ends_with(ending); });
  return halves;
}

void LayerTensors::multiply(const StoredTensor& tensor, bool along_first, std::span<const float> factors) {
  const StoredTensor old = current(tensor);
  const bool fits = !old.shape.empty() && (along_first ? old.shape.front() : old.shape.back()) == std::ssize(factors);
  if (!fits || !is_float(old.type)) {
    throw tensor_error(
        old, concat("is ", name_of(old.type), " of shape ", describe(old.shape), ", but should be floats ", "whose ",
                    along_first ? "first" : "last", " axis is ", factors.size(),
                    " long, to be scaled with its linear layer. Download the model again"));
  }
  std::vector<float> values = floats_of(old);
  const std::size_t run = along_first ? values.size() / factors.size() : 1;
  for (auto value = values.begin(); value != values.end();) {
    for (const float factor : factors) {
      for (std::size_t step = 0; step < run; ++step) *value++ *= factor;
    }
  }
  put(tensor_of_floats(old.name, widens_ ? DType::f32 : old.type, old.shape, values));
}

}  // namespace tailrace
