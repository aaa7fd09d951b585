#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "base/stored_matrix.h"
#include "layers/decoder_spec.h"

namespace tailrace {

/// One stored linear layer's result gains scale * expand * reduce * input.
struct LoraPair {
  std::shared_ptr<const StoredMatrix> reduce;
  std::shared_ptr<const StoredMatrix> expand;
  float scale = 0;
};

/// One of the caller's adapters, checked against the model.
struct Lora {
  std::string name;
  /// By the `module_name` of the model's matrix. So a pair is stacked and cut exactly as that matrix is.
  std::map<std::string, LoraPair> pairs;
};

struct LoraSpec {
  /// In the order of their `BatchRow::adapter`.
  std::vector<Lora> adapters;
};

inline std::vector<std::string> adapter_names(const DecoderSpec& decoder) {
  std::vector<std::string> names;
  if (!decoder.lora) return names;
  for (const Lora& adapter : decoder.lora->adapters) names.push_back(adapter.name);
  return names;
}

/// "model.layers.0.mlp.up_proj".
inline std::string module_name(const StoredMatrix& matrix) {
  return matrix.weight.name.substr(0, matrix.weight.name.rfind('.'));
}

}  // namespace tailrace
