#pragma once

#include <memory>

#include "base/byte_source.h"
#include "checkpoint/tensor_set.h"

namespace tailrace {

/// Reads the header alone, and checks that its tensors fill the file exactly.
void add_safetensors(const std::shared_ptr<const ByteSource>& source, TensorSet& tensors);

}  // namespace tailrace
