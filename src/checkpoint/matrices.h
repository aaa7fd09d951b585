#pragma once

#include <memory>
#include <string>

#include "base/stored_matrix.h"
#include "checkpoint/tensor_set.h"

namespace tailrace {

/// Takes the linear layer `name`, in whichever format its own tensors show, with its bias if `biased`.
std::shared_ptr<const StoredMatrix> take_matrix(TensorSet& tensors, const std::string& name, const Extent& outputs,
                                                const Extent& inputs, bool biased);

/// Takes `name`_blocks and `name`_scales, in which gpt-oss keeps one projection of all of a layer's experts, and gives
/// the first expert's. Each next one's tensors lie their own size further on.
StoredMatrix take_mxfp4_experts(TensorSet& tensors, const std::string& name, const Extent& count, const Extent& outputs,
                                const Extent& inputs);

}  // namespace tailrace
