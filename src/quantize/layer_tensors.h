#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "layers/decoder_spec.h"
#include "quantize/recipe.h"

namespace tailrace {

std::vector<std::byte> bytes_of(const StoredTensor& tensor);
StoredTensor tensor_in_memory(std::string name, DType type, Shape shape, std::vector<std::byte> bytes);
StoredTensor tensor_of_floats(std::string name, DType type, Shape shape, std::span<const float> values);
std::vector<float> floats_of(const StoredTensor& tensor);

using LinearPointer = std::shared_ptr<const StoredMatrix>;

/// Calls `replace` once for each stored linear, so that slices of one go on sharing it.
void replace_linears(SublayerSpec& sublayer, const std::function<LinearPointer(const LinearPointer&)>& replace);

struct AdaptedSublayer {
  SublayerSpec spec;
  LoraSpec lora;
};

/// The tensors of one layer that quantising has changed, over the checkpoint's own.
class LayerTensors {
 public:
  /// `widens` keeps every rescaled tensor as f32, instead of in its own type.
  LayerTensors(const NamedTensors& source, bool widens, NamedTensors changed = {})
      : source_(source), widens_(widens), changed_(std::move(changed)) {}

  const NamedTensors& changed() const { return changed_; }
  void put(const StoredTensor& tensor) { changed_[tensor.name] = tensor; }

  /// Divides a norm's weights, and moves `factors` to what its rounded weights really were divided by.
  void divide_norm(const NormSpec& norm, std::vector<float>& factors);
  /// In the linear's adapters, and in its own weights unless they have been rounded.
  void multiply_inputs(const StoredMatrix& linear, std::span<const float> factors);
  /// In its weights or their scales, its bias and its adapters.
  void divide_outputs(const StoredMatrix& linear, std::span<const float> divisors);

  /// The sublayer as it is now, with its own pairs of the Partial LoRA in `lora`.
  AdaptedSublayer current(SublayerSpec original, const LoraSpec& lora) const;

 private:
  const StoredTensor& current(const StoredTensor& tensor) const;
  NormSpec current(NormSpec norm) const;
  LinearPointer current(const StoredMatrix& matrix) const;
  /// Those halves of the linear's low-rank pairs whose names end so, used by our models or not.
  std::vector<StoredTensor> adapter_halves(const std::string& linear, const std::string& ending) const;
  /// Multiplies along the first axis, or else the last.
  void multiply(const StoredTensor& tensor, bool along_first, std::span<const float> factors);

  const NamedTensors& source_;
  bool widens_;
  NamedTensors changed_;
};

}  // namespace tailrace
