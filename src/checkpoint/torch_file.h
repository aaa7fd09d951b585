#pragma once

#include <memory>

#include "base/byte_source.h"
#include "checkpoint/tensor_set.h"

namespace tailrace {

/// Reads the headers of a state dict that torch.save wrote, and checks that each tensor lies within its storage.
void add_torch_file(const std::shared_ptr<const ByteSource>& source, TensorSet& tensors);

}  // namespace tailrace
