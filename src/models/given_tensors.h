#pragma once

#include <vector>

#include "models/origin.h"

namespace tailrace {

/// Takes tensors under the names that transformers has in memory, or under the checkpoint's own, and gives them as the
/// checkpoint has them. Throws InvalidArgumentError for one that the model has no place for.
std::vector<StoredTensor> match_tensors(const Model& model, const std::vector<StoredTensor>& given);

}  // namespace tailrace
