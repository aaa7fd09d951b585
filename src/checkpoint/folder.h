#pragma once

#include <filesystem>

#include "checkpoint/config.h"
#include "checkpoint/tensor_set.h"

namespace tailrace {

/// A model folder's config.json.
Config read_config(const std::filesystem::path& folder);

/// The headers of a model folder's weight files. An index only names the files: their headers say what each holds.
/// With `problems`, files that cannot be read are listed there and left out.
TensorSet read_tensors(const std::filesystem::path& folder, Problems* problems = nullptr);

}  // namespace tailrace
