#pragma once

#include <filesystem>

#include "checkpoint/config.h"
#include "checkpoint/tensor_set.h"
#include "models/model.h"

namespace tailrace {

/// All that a model was read from.
struct ModelOrigin {
  std::filesystem::path folder;
  ModelOptions options;
  Config config;
  TensorSet tensors;
};

/// The same model, with its types and its adapters, over other tensors of the same names and shapes.
Model with_tensors(const Model& model, TensorSet tensors);

/// The tensors in a folder of safetensors or PyTorch's files.
std::vector<StoredTensor> read_weight_files(const std::filesystem::path& folder);

/// Checks one more adapter against the model, and adds to `notices` what goes unused.
Lora read_adapter(const Model& model, const std::string& name, const std::filesystem::path& folder,
                  std::vector<std::string>& notices);

}  // namespace tailrace
