#pragma once

#include <memory>
#include <string>

#include "base/stored_matrix.h"
#include "checkpoint/tensor_set.h"

namespace tailrace {

/// Takes the linear layer `name`, in whichever format its own tensors show, with its bias if `biased`.
std::shared_ptr<const StoredMatrix> take_matrix(TensorSet& tensors, const std::string& name, const Extent& outputs,
                                                const Extent& inputs, bool biased);

}  // namespace tailrace
