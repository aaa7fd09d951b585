#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "checkpoint/config.h"
#include "checkpoint/tensor_set.h"

// What any checkpoint may hold beyond its family's own fields and weights.
namespace tailrace {

/// Throws CheckpointError for the fields by which transformers changes the arithmetic of any decoder.
void reject_other_attention(const Config& config, bool reads_layer_configs = false);

/// Throws CheckpointError if the config sends transformers to other files than those that we read.
void reject_other_files(const Config& config, const TensorSet& tensors);

/// Once the model has taken its tensors, ignores those that change no logit, and returns what to tell the user.
/// `has_own_code`: its authors' code might use a module that we do not know.
std::vector<std::string> ignore_extras(const std::filesystem::path& folder, TensorSet& tensors, bool has_own_code);

}  // namespace tailrace
