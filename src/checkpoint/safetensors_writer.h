#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "base/stored_tensor.h"

// Each file appears whole, and on the disk, or not at all. Failures are Errors that name it.
namespace tailrace {

/// No tensor's type is `other`. `poll` is called often, and what it throws ends the writing.
void write_safetensors(const std::filesystem::path& path, std::vector<StoredTensor> tensors,
                       const std::function<void()>& poll);

/// Each file's name, and what it holds.
using Shards = std::vector<std::pair<std::string, std::vector<StoredTensor>>>;

void write_safetensors_index(const std::filesystem::path& folder, const Shards& shards);

}  // namespace tailrace
