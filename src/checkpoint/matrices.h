#pragma once

#include <memory>
#include <set>
#include <string>

#include "base/stored_matrix.h"
#include "checkpoint/config.h"
#include "checkpoint/tensor_set.h"

namespace tailrace {

/// Throws CheckpointError if the config's `quantization_config` declares a format that we do not run.
void check_quantization_is_supported(const Config& config);

/// Throws CheckpointError if `quantization_config` contradicts the group sizes that the tensors were found to have.
void check_quantization_agrees(const Config& config, const std::set<int>& group_sizes);

/// Takes the linear layer `name`, dense or AWQ as its own tensors show, with its bias if `biased`.
std::shared_ptr<const StoredMatrix> take_matrix(TensorSet& tensors, const std::string& name, const Extent& outputs,
                                                const Extent& inputs, bool biased);

}  // namespace tailrace
